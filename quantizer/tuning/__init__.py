"""Choices that are made by measuring the model's outputs."""
