from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.base import Op, ops_with
from ...dialects.interfaces import Clamps
from ...dialects.locations import blame
from ...dialects.onnx import activations as functions
from ...dialects.onnx import elementwise, layers, quantized
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.functions import TanhOp
from ...dialects.onnx.moves import data_of, is_move
from ...dialects.program import body_ops, entry
from ...errors import Error
from ..marks import PRODUCTS, is_real, keep_float, mark

_WITH_INTEGER_FORM = (
    *PRODUCTS,
    *ops_with(Clamps),
    elementwise.AddOp,
    elementwise.MulOp,
    layers.AveragePoolOp,
    layers.GlobalAveragePoolOp,
    functions.SigmoidOp,
    functions.HardSigmoidOp,
    functions.HardSwishOp,
    functions.LeakyReluOp,
    TanhOp,
)
_QUANTIZED = (quantized.LinearMap, quantized.DynamicQuantizeLinearOp)


def refuse_quantized(module: ModuleOp) -> None:
    for op in body_ops(entry(module)):
        if isinstance(op, _QUANTIZED) or op.dialect_name() in ("torch", "tflite", "qint"):
            with blame(op):
                raise Error("the model is quantized already")


def _annotate(op: Op) -> None:
    constants = [constant_value(operand) for operand in op.operands]
    if is_move(op):
        # Rows picked from a float table are quantized after the picking, if at all.
        if is_real(op.result) and any(constant_value(value) is None for value in data_of(op)):
            mark(op)
    elif isinstance(op, _WITH_INTEGER_FORM) and is_real(op.result):
        mark(op)
        if isinstance(op, PRODUCTS) and not all(
            c is None or np.isfinite(c).all() for c in constants
        ):
            keep_float(op, "a weight or bias is not finite")
    elif isinstance(op, PRODUCTS):
        keep_float(op, "only float32 is quantized")


@dataclass(frozen=True)
class AnnotateQuantization(ModulePass):
    """Mark each float32 op that has an integer form with `qopt.quantize`.

    These are convolutions, matrix products, Add, Mul, pools, clamps, the common activations and
    data movement. No value changes.
    """

    name = "annotate-quantization"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        refuse_quantized(op)
        for inner in body_ops(entry(op)):
            with blame(inner):
                _annotate(inner)
