"""Conversion-rate prediction under selection bias and delayed feedback."""
