"""The patterns of `fuse-quantized-ops`."""
