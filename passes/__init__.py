"""One pass a file, and the named pipelines."""
