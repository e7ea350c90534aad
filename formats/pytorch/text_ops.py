"""The meaning of the torch-level ops in torch-mlir's text."""

import operator
from collections.abc import Callable
from typing import Any

from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.tensors import rank_of, shape_of
from ...errors import Error
from ...interpreter import evaluate
from .aten_builder import known
from .quantized import Quantized, QuantizedTranslator, codes_of, supports


def _size(x: Quantized | SSAValue, axis: int | None = None) -> Any:
    shape = shape_of(codes_of(x))
    if None in (shape if axis is None else [shape[axis]]):
        raise Error("the size of a dynamic dimension is not supported")
    return list(shape) if axis is None else shape[axis]


def _same(value: Any) -> Any:
    return value


def _item(x: SSAValue) -> Any:
    """The number in a constant, or in one op on constants, such as the clamped fill of a pad."""
    if isinstance(op := x.owner, Op) and len(op.results) == 1:
        arrays = [None if value is None else known(value, "the tensor") for value in op.inputs]
        return evaluate(op, arrays)[0].item()
    return known(x, "the tensor").item()


def _list(*items: Any) -> list[Any]:
    return list(items)


def _rank(x: Quantized | SSAValue) -> int:
    return rank_of(codes_of(x))


_ARITHMETIC = ("add", "sub", "mul", "div", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
# These are worked out as they are read.
_FOLDED: dict[str, Callable[..., Any]] = {
    **{
        f"aten.{name}.{overload}": getattr(operator, "truediv" if name == "div" else name)
        for name in _ARITHMETIC
        for overload in ("int", "float", "float_int", "int_float")
    },
    **dict.fromkeys(("prim.ListUnpack", "derefine", "tensor_static_info_cast"), _same),
    "prim.ListConstruct": _list,
    "aten.__getitem__.t": operator.getitem,
    "aten.item": _item,
    "aten.Int.Scalar": int,
    "aten.Int.bool": int,
    "aten.Float.Scalar": float,
    "aten.size": _size,
    "aten.size.int": _size,
    "aten.dim": _rank,
}


def is_known(name: str) -> bool:
    return name in _FOLDED or supports(name)


def call(translator: QuantizedTranslator, name: str, operands: list[Any]) -> Any:
    """The result of `torch.<name>`. Tensors are SSA values, and the rest are Python values."""
    if name not in _FOLDED:
        return translator.call(name, *operands)
    try:
        return _FOLDED[name](*operands)
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError):
        raise Error("these arguments are not supported") from None
