"""Tensors and data sets in files."""
