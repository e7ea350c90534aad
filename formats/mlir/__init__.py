"""MLIR text: qopt's own, and torch-mlir's."""
