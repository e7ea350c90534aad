"""Embedding tables: int8 with a scale for each row, dequantized after the rows are picked."""

import numpy as np

from ...dialects.base import Op
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.elementwise import MulOp
from ...dialects.onnx.indexing import GatherOp
from ...dialects.onnx.quantized import DequantizeLinearOp
from ...dialects.tensors import retyped, shape_of, tensor_type
from ...numerics.arrays import Array
from ...numerics.quantization import Quantization
from ...passes.rewriting import DECLINED, Builder
from ..marks import is_real
from ..naming import step
from ..ranges.grids import weight_grid
from .storage import Storage

_LEAST_SIZE, _LEAST_WIDTH = 1024, 8
"""Below these, the added ops and the scales take up most of what the codes save."""


def table_of(op: Op) -> Array | None:
    """The float32 matrix from which the op picks rows, if it is worth quantizing."""
    if not isinstance(op, GatherOp) or not is_real(op.result) or DECLINED in op.attributes:
        return None
    table = constant_value(op.x)
    if table is None or table.ndim != 2 or op.axis % 2:
        return None
    return table if table.size >= _LEAST_SIZE and table.shape[1] >= _LEAST_WIDTH else None


def row_grid(table: Array) -> Quantization:
    return weight_grid(table, 0, 127, 1, 0)


def look_up_codes(op: Op, codes: Array, scales: Array, storage: Storage) -> Op:
    """The op that gives what the Gather `op` does, from the table's codes and its rows' scales."""
    assert isinstance(op, GatherOp)
    indices = op.indices
    stored = storage.constant(step(op, "table_quantized"), codes)
    picked = step(op, "codes").emit(GatherOp, [stored, indices], retyped(op.result, codes.dtype))
    # A dequantize takes scales along one axis only, and the indices may have several.
    one = step(op, "unit").constant(np.ones((), np.float32))
    steps = step(op, "DequantizeLinear").emit(DequantizeLinearOp, [picked, one], op.result.type)
    column = step(op, "table_scale").constant(scales.reshape(-1, 1))
    kind = tensor_type((*shape_of(op.result)[:-1], 1), scales.dtype)
    row_scales = step(op, "scales").emit(GatherOp, [column, indices], kind)
    return Builder(op).insert(MulOp.of([steps, row_scales], op.result.type))
