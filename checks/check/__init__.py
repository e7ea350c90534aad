"""The check loop, and the subjects that it judges."""
