"""Cutting a model into layers."""
