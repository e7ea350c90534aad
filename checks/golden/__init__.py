"""Golden vectors: what a test bench needs to check each integer op."""
