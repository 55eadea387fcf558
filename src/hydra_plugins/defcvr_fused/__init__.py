"""Hydra plugins that run a defcvr sweep as a few stacked fits.

Hydra imports every plugin for every application, so these import defcvr only when they are used.
"""
