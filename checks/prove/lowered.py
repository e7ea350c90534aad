"""The real value of a layer that is lowered already: its own formula, with no rounding or wrap."""

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import qint, torch
from ...dialects.base import Op
from ...dialects.onnx.elementwise import AddOp, ClipOp, MulOp
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, collapse, is_float
from ...numerics.quantization import Quantization
from .formulas import Apply, Node, Spread, Unprovable
from .sum_tracing import SumTracer
from .sums import Mean, Scaled
from .tracing import applied, constant

_FLOAT = np.dtype(np.float64)
_ARITHMETIC = (qint.Accumulating, qint.MulOp, qint.Rounded, qint.DequantizeOp)


class RealTracer(SumTracer):
    def traced(self, op: Op, value: SSAValue, elements: Array) -> Node:
        node, shape = super().traced(op, value, elements), self.shape(value)
        if not isinstance(op, _ARITHMETIC):
            if any(x and is_float(x.dtype) for x in node.operands) and not is_float(node.dtype):
                raise Unprovable(f"it is lowered already, and {op.name} has no real value")
            return node

        def known(values: Array | float) -> Node:
            return constant(collapse(np.asarray(values, float)), shape, elements)

        def combined(kind: type[Op], *operands: Node | None) -> Node:
            return Apply(_FLOAT, kind, {}, operands=operands)

        def term(x: Node | None, zero_point: Array, factor: Array | float = 1) -> Node:
            assert x
            if not is_float(x.dtype):
                settings = {"quant": Quantization(np.array(1.0), np.zeros((), x.dtype))}
                x = applied(torch.DequantizeOp, [x], _FLOAT, settings, shape, elements)
            return combined(MulOp, combined(AddOp, x, known(-1.0 * zero_point)), known(factor))

        def clamped(real: Node, zero_point: Array | int = 0) -> Node:
            low = known(_wide(op, "min", -np.inf) - zero_point)
            high = known(_wide(op, "max", np.inf) - zero_point)
            return combined(ClipOp, real, low, high)

        if isinstance(op, qint.Accumulating):
            _, bias = node.operands
            is_bare = value is self.piece.output and not bias
            return node.x if is_bare else Scaled(_FLOAT, 0, operands=node.operands)
        if isinstance(op, qint.MulOp):
            a, b = node.operands
            return combined(MulOp, term(a, op.a_zero_point), term(b, op.b_zero_point))
        if isinstance(op, qint.DequantizeOp):
            real = term(node.x, op.zero_point, op.scale)
            return clamped(real if op.bias is None else combined(AddOp, real, known(op.bias)))
        unit = 0.5**op.shift if isinstance(op, qint.FixedPoint) else 1 / _wide(op, "scale")
        if isinstance(node, Mean):
            gain = unit * _wide(op, "multiplier") * _wide(op, "x_scale")
            spreads = {name: node.spreads[name] for name in ("centre", "count")}
            spreads["x_scale"] = Spread(np.asarray(gain), shape, elements)
            real = Scaled(_FLOAT, 0, spreads=spreads, operands=[node.x, None])
        elif isinstance(op, qint.AddOp | qint.AddFloatOp):
            a, b, *_ = node.operands
            gains = {x: unit * _wide(op, f"{x}_multiplier") * _wide(op, f"{x}_scale") for x in "ab"}
            a, b = term(a, op.a_zero_point, gains["a"]), term(b, op.b_zero_point, gains["b"])
            real = combined(AddOp, a, b)
        else:
            assert isinstance(op, qint.RescaleOp | qint.RescaleFloatOp)
            offset = _wide(op, "offset", 0)
            offset = offset * (unit if isinstance(op, qint.RescaleOp) else op.multiplier)
            scaled = term(node.x, op.x_zero_point, unit * op.multiplier)
            real = combined(AddOp, scaled, known(offset))
        real = clamped(real, op.zero_point)
        if value is not self.piece.output and dtype_of(value).itemsize > 2:
            return combined(AddOp, real, known(op.zero_point))
        if dtype_of(value).itemsize > 2:
            raise Unprovable("it is lowered already, and its result is not codes")
        settings = {"quant": Quantization(np.array(1.0), op.zero_point.astype(node.dtype))}
        return applied(torch.QuantizeOp, [real], node.dtype, settings, shape, elements)


def _wide(op: Op, name: str, default: float = 1) -> Array:
    return np.asarray(op.settings().get(name, default), float)
