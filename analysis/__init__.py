"""Judging modules: the checker, and what it reports."""
