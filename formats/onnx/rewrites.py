"""Nodes that are read as other ops: old forms, and ops that only abbreviate others.

A rewrite gives the node's results, or `None` to keep the node. It hands on every attribute that it
has not accounted for, so that the importer refuses it.
"""

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import check_same_dtype
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.elementwise import CastOp
from ...dialects.tensors import dtype_of, shape_of
from ...errors import Error
from ...numerics.arrays import is_float, is_narrow_float, normalize_axis
from ..building.builder import GraphBuilder, Operand
from ..building.importer import Rewrite
from ..building.node import Node, element_code


def _operands(node: Node, count: int) -> list[SSAValue]:
    values = [operand for operand in node.operands if isinstance(operand, SSAValue)]
    if not len(values) == len(node.operands) == count:
        raise Error(f"it takes {count} operands, not {len(values)}")
    return values


def _batch_normalization(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """A vector is a batch with one channel."""
    x, *others = node.operands or [None]
    if not isinstance(x, SSAValue) or len(shape_of(x)) != 1:
        return None
    axis = np.array([1], np.int64)
    y = b.emit("BatchNormalization", b.emit("Unsqueeze", x, axis), *others, **node.attributes)
    return [b.emit("Squeeze", y, axis)]


def _cast_like(node: Node, b: GraphBuilder) -> list[SSAValue]:
    """A Cast to the second operand's element type."""
    x, like = _operands(node, 2)
    return [b.emit("Cast", x, **node.attributes | {"to": element_code(dtype_of(like))})]


def _channels_first(node: Node, b: GraphBuilder, op_type: str) -> list[SSAValue]:
    """The op, for a node whose image has its channels last."""
    x, *others = node.operands or [None]
    if not isinstance(x, SSAValue) or (rank := len(shape_of(x))) < 3:
        raise Error("its first operand must be an image")
    image = b.emit("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])
    y = b.emit(op_type, image, *others, **node.attributes)
    return [b.emit("Transpose", y, perm=[0, *range(2, rank), 1])]


def _microsoft_conv(node: Node, b: GraphBuilder) -> list[SSAValue]:
    """ONNX's QLinearConv, between two Transposes if it has `channels_last`."""
    if (channels_last := node.attributes.pop("channels_last", 0)) not in (0, 1):
        raise Error("'channels_last' must be 0 or 1")
    if channels_last:
        return _channels_first(node, b, "QLinearConv")
    return [b.emit("QLinearConv", *node.operands, **node.attributes)]


def _nhwc_max_pool(node: Node, b: GraphBuilder) -> list[SSAValue]:
    """A MaxPool between two Transposes."""
    return _channels_first(node, b, "MaxPool")


def _before_narrowing(value: Operand) -> SSAValue | None:
    """The int64 constant that a Cast to int32 leaves unchanged."""
    if not isinstance(value, SSAValue) or not isinstance(cast := value.owner, CastOp):
        return None
    codes = constant_value(cast.x)
    if codes is None or (codes.dtype, dtype_of(value)) != (np.int64, np.int32):
        return None
    return cast.x if (codes == codes.astype(np.int32)).all() else None


def _wide_bias(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """ONNX dequantizes no int64, so such a bias is saved behind a Cast. Its type picks a kernel."""
    x, scale, zero_point, *others = [*node.operands, *[None] * (3 - len(node.operands))]
    codes, zero = _before_narrowing(x), _before_narrowing(zero_point)
    if codes is None or node.dtype is not None or (zero_point is not None and zero is None):
        return None
    return [b.emit("DequantizeLinear", codes, scale, zero, *others, **node.attributes)]


def _dropout(node: Node, b: GraphBuilder) -> list[SSAValue]:
    """An Identity: outside training it drops nothing, whatever the ratio and the seed."""
    x, _, mode, *others = [*node.operands, *[None] * (3 - len(node.operands))]
    training = constant_value(mode) if isinstance(mode, SSAValue) else np.False_
    if training is None or training.any():
        raise Error("training mode is not supported, so training_mode must be a constant false")
    attributes = {k: v for k, v in node.attributes.items() if k not in ("ratio", "seed")}
    y = b.emit("Identity", x, *others, **attributes)
    if not any(result.used for result in node.declared[1:]):
        return [y]
    if node.opset < 12:
        raise Error("before opset 12, the mask is not defined outside training")
    return [y, b.emit("Expand", np.array(True), b.emit("Shape", x))]


def _flattened(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """Before opset 13, Softmax and its kin take all the axes from `axis` on as one."""
    if node.opset >= 13:
        return None
    (x,), attributes = _operands(node, 1), {"axis": 1} | node.attributes
    if not isinstance(axis := attributes["axis"], int):
        raise Error("'axis' must be an integer")
    shape = shape_of(x)
    if all(size == 1 for size in shape[normalize_axis(axis, len(shape)) + 1 :]):
        return [b.emit(node.op_type, x, **attributes)]
    rows = b.emit(node.op_type, b.emit("Flatten", x, axis=axis), **attributes | {"axis": 1})
    sizes = b.emit("Shape", x) if None in shape else np.array(shape, np.int64)
    return [b.emit("Reshape", rows, sizes, allowzero=1)]


def _gemm(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """A MatMul and an Add, for integers or a first factor that is no matrix, as opset 29 allows."""
    a, w, c = [*node.operands, None, None, None][:3]
    if not isinstance(a, SSAValue) or not (rank := len(shape_of(a))):
        return None
    dtype = dtype_of(a)
    if is_float(dtype) if rank == 2 else node.opset < 29:
        return None
    if not isinstance(w, SSAValue) or len(shape_of(w)) != 2 or len(node.operands) > 3:
        raise Error("it takes a tensor, a matrix and an optional addend")
    check_same_dtype(a, w, c if isinstance(c, SSAValue) else None)
    rest = dict(node.attributes)
    alpha, beta = (rest.pop(name, 1.0) for name in ("alpha", "beta"))
    if not isinstance(alpha, float) or not isinstance(beta, float):
        raise Error("alpha and beta must be floats")
    if not is_float(dtype) and not {alpha, beta} <= {0, 1}:
        raise Error("with integers, alpha and beta must be 0 or 1")
    if rest.pop("transA", 0) and rank > 1:
        a = b.emit("Transpose", a, perm=[*range(rank - 2), rank - 1, rank - 2])
    w = b.emit("Transpose", w, perm=[1, 0]) if rest.pop("transB", 0) else w
    c = c if isinstance(c, SSAValue) and beta else None
    # In half precision the product alone may overflow, or be cancelled once it has been rounded.
    inner = np.dtype(np.float32) if is_narrow_float(dtype) and (c or alpha != 1.0) else dtype
    y = b.emit("MatMul", b.cast(a, inner), b.cast(w, inner), **rest)
    y = y if alpha == 1.0 else b.emit("Mul", y, np.array(alpha, inner))
    if c is not None:
        c = b.cast(c, inner)
        y = b.emit("Add", y, c if beta == 1.0 else b.emit("Mul", c, np.array(beta, inner)))
    return [b.cast(y, dtype)]


def _group_normalization(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """Before opset 21, the scale and the bias have one element for each group."""
    if node.opset >= 21:
        return None
    (x, *parameters), groups = _operands(node, 3), node.attributes.get("num_groups")
    channels = [*shape_of(x), None, None][1]
    if not isinstance(groups, int) or groups < 1 or not channels or channels % groups:
        raise Error("the number of channels must be known, and a multiple of 'num_groups'")
    if any(shape_of(parameter) != (groups,) for parameter in parameters):
        return None  # Some exporters wrote today's form.
    group_of = np.arange(channels, dtype=np.int64) // (channels // groups)
    by_channel = [b.emit("Gather", parameter, group_of) for parameter in parameters]
    return [b.emit("GroupNormalization", x, *by_channel, **node.attributes)]


def _in_type_of_scale(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """Where a normalization's input and scale may differ in type, its result has the scale's."""
    x, scale = [*node.operands, None, None][:2]
    if not isinstance(x, SSAValue) or not isinstance(scale, SSAValue):
        return None
    if dtype_of(x) == dtype_of(scale) or not is_float(dtype_of(x)):
        return None
    wide = np.float64 if np.float64 in (dtype_of(x), dtype_of(scale)) else np.float32
    operands = [b.cast(v, wide) if isinstance(v, SSAValue) else v for v in node.operands]
    y, *others = b.emit_all(node.op_type, len(node.declared), *operands, **node.attributes)
    return [b.cast(y, dtype_of(scale)), *others]


def _one_hot(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """Before opset 11, a negative index is out of range, and does not count from the end."""
    if node.opset >= 11:
        return None
    indices, depth, values = _operands(node, 3)
    indices, beyond = (b.cast(x, np.int64) for x in (indices, depth))
    indices = b.emit("Where", b.emit("Less", indices, np.array(0, np.int64)), beyond, indices)
    return [b.emit("OneHot", indices, depth, values, **node.attributes)]


def _old_resize(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """Upsample and Resize 10 count from the corner. Nearest rounds down to grow, up to shrink."""
    if node.op_type == "Resize" and node.opset >= 11:
        return None
    x, scales = _operands(node, 2)
    if unknown := node.attributes.keys() - {"mode"}:
        raise Error(f"unknown attribute '{min(unknown)}'")
    attributes = node.attributes | {"coordinate_transformation_mode": "asymmetric"}
    known, one = constant_value(scales), np.ones((), dtype_of(scales))
    may_shrink = node.op_type == "Resize" and (known is None or (known < 1).any())
    if may_shrink and attributes.get("mode", "nearest") == "nearest":
        x = b.emit("Resize", x, None, b.emit("Min", scales, one), nearest_mode="ceil", **attributes)
        scales = b.emit("Max", scales, one)
    return [b.emit("Resize", x, None, scales, nearest_mode="floor", **attributes)]


def _scatter(node: Node, b: GraphBuilder) -> list[SSAValue]:
    """ScatterElements, under its old name."""
    return [b.emit("ScatterElements", *node.operands, **node.attributes)]


def _sum(node: Node, b: GraphBuilder) -> list[SSAValue] | None:
    """With two operands, an Add."""
    return [b.emit("Add", *node.operands, **node.attributes)] if len(node.operands) == 2 else None


REWRITES: dict[str, Rewrite] = {
    "BatchNormalization": _batch_normalization,
    "CastLike": _cast_like,
    "DequantizeLinear": _wide_bias,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GroupNormalization": _group_normalization,
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _flattened),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _in_type_of_scale),
    "OneHot": _one_hot,
    **dict.fromkeys(("Resize", "Upsample"), _old_resize),
    "Scatter": _scatter,
    "Sum": _sum,
    "com.microsoft.NhwcMaxPool": _nhwc_max_pool,
    "com.microsoft.QLinearConv": _microsoft_conv,
}


def all_rewrites() -> dict[str, Rewrite]:
    """With the expansions of fused ops, which most models never load."""
    from .expansions import EXPANSIONS

    return {**REWRITES, **EXPANSIONS}
