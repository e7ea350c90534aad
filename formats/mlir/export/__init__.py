"""What the linalg and TOSA exports share."""
