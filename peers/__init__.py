"""Other stacks, and the processes that run them."""

TIME_LIMIT = 300.0
"""In seconds, for each run."""
