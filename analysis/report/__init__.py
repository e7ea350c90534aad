"""What a check found, as data, text and a page."""
