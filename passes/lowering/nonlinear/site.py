"""What a kernel is given: one float op between dequantizes and a quantize."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint, torch
from ....dialects.base import Op
from ....dialects.tensors import retyped
from ....numerics.arrays import Array, collapse
from ....numerics.quantization import Quantization
from ....numerics.rounding import saturate
from ....numerics.targets import Target
from ...fusion.inputs import Codes, codes_of
from ...rewriting import Builder, Decline
from ..targets.common import fixed_settings


def per_tensor(quant: Quantization) -> Quantization:
    quant = quant.map(collapse)
    if not (quant.is_per_tensor and quant.scale.dtype == np.float32 and quant.scale > 0):
        raise Decline("the target's kernel needs one positive float32 scale for each tensor")
    if quant.dtype.name not in ("int8", "uint8", "int16"):
        raise Decline(f"the target has no kernel for {quant.dtype} codes")
    if quant.dtype == np.int16 and quant.zero_point.any():
        raise Decline("the target's 16-bit codes have no zero point")
    return quant


@dataclass(frozen=True)
class Site:
    target: Target
    builder: Builder
    quantize: torch.QuantizeOp
    y: Quantization

    def codes(self, value: SSAValue) -> Codes:
        """An operand's codes, which are of the result's type."""
        codes, quant = codes_of(value, "the input")
        if quant.dtype != self.y.dtype:
            raise Decline("the target's kernel cannot change the type of the codes")
        return Codes(codes, per_tensor(quant))

    def twice(self, multiplier: Array) -> dict[str, Any]:
        """The settings of a rescale that rounds twice."""
        if not (np.abs(multiplier) < 2**14).all():
            raise Decline("its multiplier would overflow the target's kernel")
        return fixed_settings(self.target, "fixed-twice", np.asarray(multiplier, np.float64))

    def int32(self, value: int) -> SSAValue:
        return self.builder.constant(np.array(value, np.int32))

    def wide(self, kind: type[Op], *operands: SSAValue, **settings: Any) -> SSAValue:
        """An op with an int32 result of its first operand's shape."""
        return self.builder.emit(kind, operands, retyped(operands[0], np.int32), **settings)

    def result(self, kind: type[Op], *operands: SSAValue, **settings: Any) -> SSAValue:
        return self.builder.emit(kind, operands, self.quantize.result.type, **settings)

    def look_up(self, x: SSAValue, table: Array) -> SSAValue:
        return self.builder.emit(qint.LookupOp, [x, self.builder.constant(table)])

    def tabled(self, x: SSAValue, steps: Array) -> SSAValue:
        """The result, given its distance from the zero point for every code of `x`."""
        return self.look_up(
            x, saturate(steps + self.y.zero_point, self.y.dtype, *self.y.code_range)
        )
