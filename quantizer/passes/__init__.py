"""The rewrites that quantize a model."""
