"""Which outputs hold a score for each class or token, along their last axis."""

from collections.abc import Container
from typing import Literal, TypeAlias

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ..dialects.base import Op
from ..dialects.interfaces import Product
from ..dialects.onnx.elementwise import AddOp, CastOp, MulOp
from ..dialects.onnx.layers import GlobalAveragePoolOp
from ..dialects.onnx.moves import is_move
from ..dialects.onnx.normalization import LogSoftmaxOp, SoftmaxOp
from ..dialects.program import Port, output_ports, varying_values
from ..dialects.shared import Convolution
from ..dialects.tensors import shape_of
from ..numerics.arrays import Array, compatible, is_float

ScoreKind: TypeAlias = Literal["logits", "probabilities"]
_VOCABULARY = 1000


def score_outputs(function: FuncOp) -> dict[SSAValue, ScoreKind]:
    """Those that a product or softmax makes, or that are named as logits."""
    varying = set(varying_values(function))
    return {port.value: kind for port in output_ports(function) if (kind := _kind(port, varying))}


def _kind(port: Port, varying: Container[SSAValue]) -> ScoreKind | None:
    if not is_float(port.dtype) or not 1 <= len(port.shape) <= 3:
        return None
    op = _head(port.value, varying)
    if isinstance(op, SoftmaxOp):
        return "probabilities"
    if isinstance(op, Convolution):  # Its last axis is time, until a pool or a move.
        is_head = compatible(shape_of(op.result)[1:2], port.shape[-1:])
    else:
        is_head = isinstance(op, LogSoftmaxOp | Product)
    return "logits" if is_head or "logit" in port.name.lower() else None


def _head(value: SSAValue, varying: Container[SSAValue]) -> Op | None:
    """The op that gives the value, but for a bias, a factor, a cast, a global pool and moves."""
    while isinstance(op := value.owner, Op) and value in varying:
        computed = [x for x in op.operands if x in varying]
        adjusts = isinstance(op, AddOp | MulOp) and len(computed) == 1
        if not (adjusts or is_move(op) or isinstance(op, CastOp | GlobalAveragePoolOp)):
            return op
        value = computed[0]
    return None


def is_mostly_offset(logits: Array) -> bool:
    """Whether most of their power is in the rows' means, which a softmax ignores.

    Only rows as long as a vocabulary count. Shorter ones may be a regression's, where it matters.
    """
    if logits.shape[-1] < _VOCABULARY:
        return False
    return bool(np.square(logits.mean(-1)).mean() > logits.var(-1).mean())


def centred(scores: Array) -> Array:
    return scores - scores.mean(-1, keepdims=True)
