"""Preparing, rounding and storing weights."""
