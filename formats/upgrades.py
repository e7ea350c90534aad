"""Where opset differences end: each upgrade rewrites a node into the form that its op has.

An upgrade removes only the attributes that it has accounted for. The importer refuses any other
that the op does not declare.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import SSAValue

from ..dialects.tensors import dtype_of, shape_of
from ..errors import Error
from ..numerics.arrays import MAX_RANK, Array, DType, is_float
from .node import Node, onnx_dtype

Upgrade = Callable[[Node], None]


def _operand_dtype(node: Node, index: int) -> DType:
    operand = node.operands[index] if index < len(node.operands) else None
    if operand is None:
        raise Error(f"operand {index + 1} is missing")
    return dtype_of(operand) if isinstance(operand, SSAValue) else operand.dtype


def _array(name: str, value: Any, dtype: DTypeLike) -> Array:
    given = np.asarray(value)
    if given.size and given.dtype.kind not in ("if" if is_float(np.dtype(dtype)) else "i"):
        raise Error(f"'{name}' must hold {np.dtype(dtype)}, not {str(value)[:60]}")
    with np.errstate(over="ignore"):
        return given.astype(dtype)


def _now_operand(name: str, index: int, dtype: DTypeLike | None = None) -> Upgrade:
    """An attribute that later opsets take as an operand, by default of the first one's type."""

    def upgrade(node: Node) -> None:
        if name in node.attributes:
            node.operands += [None] * (index + 1 - len(node.operands))
            if node.operands[index] is not None:
                raise Error(f"'{name}' is given both as an attribute and as an operand")
            value = node.attributes.pop(name)
            node.operands[index] = _array(name, value, dtype or _operand_dtype(node, 0))

    return upgrade


def _default_before(opset: int, **defaults: Any) -> Upgrade:
    def upgrade(node: Node) -> None:
        if node.opset < opset:
            node.attributes = defaults | node.attributes

    return upgrade


def _implied(name: str, *values: Any) -> Upgrade:
    """An attribute that the op lacks, with the values that ask for what it does anyway."""

    def upgrade(node: Node) -> None:
        value = node.attributes.pop(name, values[0])
        if not isinstance(value, int | str) or value not in values:
            raise Error(f"{name} = {str(value)[:60]} is not supported")

    return upgrade


def _chooses_dtype(name: str) -> Upgrade:
    def upgrade(node: Node) -> None:
        if not np.array_equal(code := node.attributes.pop(name, 0), 0):
            node.dtype = onnx_dtype(code)

    return upgrade


def _cast(node: Node) -> None:
    if node.dtype is None:
        raise Error("attribute 'to' is missing")


def _quantize(node: Node) -> None:
    if node.dtype is None and all(operand is None for operand in node.operands[2:]):
        node.dtype = np.dtype(np.uint8)
    code = node.attributes.pop("precision", 0)
    if not np.array_equal(code, 0) and onnx_dtype(code) != _operand_dtype(node, 1):
        raise Error("a precision other than the scale's type is not supported")


def _reshape(node: Node) -> None:
    """The length of a shape that is computed at run time still gives the result's rank."""
    shape = node.operands[1] if len(node.operands) > 1 else None
    sizes = shape_of(shape) if isinstance(shape, SSAValue) else ()
    if len(sizes) == 1 and sizes[0] is not None and sizes[0] <= MAX_RANK:
        node.declared = [replace(result, shape=(None,) * sizes[0]) for result in node.declared]


def _constant(node: Node) -> None:
    forms = {"float": np.float32, "floats": np.float32, "int": np.int64, "ints": np.int64}
    for form, dtype in forms.items():
        if (name := f"value_{form}") in node.attributes and "value" not in node.attributes:
            node.attributes["value"] = _array(name, node.attributes.pop(name), dtype)


# Before opset 7, broadcasting had to be asked for. With an `axis` it differs, and is refused.
_BROADCAST = _implied("broadcast", 0, 1)
_LINEAR_MAP = (_chooses_dtype("output_dtype"), _implied("block_size", 0))
# These two matter only for a result of float8.
_FLOAT8_ROUNDING = (_implied("saturate", 1, 0), _implied("round_mode", "up", "down", "nearest"))

UPGRADES: dict[str, tuple[Upgrade, ...]] = {
    "Add": (_BROADCAST,),
    "Cast": (_chooses_dtype("to"), _cast, *_FLOAT8_ROUNDING),
    "Clip": (_now_operand("min", 1), _now_operand("max", 2)),
    "Concat": (_default_before(4, axis=1),),
    "Constant": (_constant,),
    "DequantizeLinear": _LINEAR_MAP,
    "Gemm": (_BROADCAST,),
    "Mul": (_BROADCAST,),
    "Pad": (_now_operand("pads", 1, np.int64), _now_operand("value", 2)),
    "QuantizeLinear": (*_LINEAR_MAP, _quantize),
    "Reshape": (_now_operand("shape", 1, np.int64), _reshape),
}
