"""Inputs that are built to drive a layer to chosen values."""
