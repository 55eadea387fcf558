"""Conversion-rate prediction under selection bias and delayed feedback."""

__version__ = "0.1.0"
