"""ONNX models. This file stays empty, so that MLIR text loads without the onnx library."""
