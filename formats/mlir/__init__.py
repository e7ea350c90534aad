"""MLIR: qopt's own text, and that of other compilers."""

MLIR_BYTECODE = b"ML\xefR"
"""How a file of bytecode starts."""
