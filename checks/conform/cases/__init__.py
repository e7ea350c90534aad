"""The models that a back end is tried on: a fixed suite, and seeded random graphs."""
