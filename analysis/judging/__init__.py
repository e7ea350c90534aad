"""References, error bounds and verdicts."""
