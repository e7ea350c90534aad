"""Whether a fault in a layer would have shown on some input. See docs/inputs.md."""
