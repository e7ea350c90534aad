"""The commands that judge something, each with its report."""
