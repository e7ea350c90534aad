"""One pass a file, and the named pipelines. A pass never changes which values a function returns."""
