"""torch-mlir's text, at the ONNX level or the torch level."""
