"""qopt's own arithmetic, which rounds once."""
