"""Reading MLIR's upstream dialects and IREE's: each op becomes `onnx` ops on whole tensors."""
