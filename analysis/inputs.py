"""Seeded inputs, for when the user gives none."""

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ..dialects import qint, torch
from ..dialects.base import Op
from ..dialects.onnx.constant import constant_value
from ..dialects.onnx.movement import Movement
from ..dialects.onnx.quantized import QuantizeLinearOp
from ..dialects.program import Port, entry, input_ports
from ..dialects.tensors import dtype_of
from ..numerics.arrays import Array, broadcasts_to, check_size, integer_range, is_float, is_integer
from ..numerics.quantization import Quantization

_BATCH, _OTHER_SIZES = 1, 32


def sample_inputs(module: ModuleOp) -> dict[str, Array]:
    return sample_function_inputs(entry(module))


def sample_function_inputs(function: FuncOp) -> dict[str, Array]:
    """Values that suit what reads them: a float spreads over the range of its quantizer."""
    random = np.random.default_rng(0)
    sizes: dict[str, int] = {}
    return {
        port.name: np.asarray(_sample(port, _shape(port, sizes), random)).astype(port.dtype)
        for port in input_ports(function)
    }


def _shape(port: Port, sizes: dict[str, int]) -> tuple[int, ...]:
    shape: list[int] = []
    for axis, size in enumerate(port.shape):
        small = _BATCH if axis == 0 and len(port.shape) > 1 else _OTHER_SIZES
        if size is None:
            size = (
                sizes.setdefault(port.dims[axis], small) if port.dims and port.dims[axis] else small
            )
        shape.append(size)
    check_size(shape, np.float64)
    return tuple(shape)


def _readers(value: SSAValue) -> list[tuple[Op, str]]:
    """The ops that read the value, perhaps after moving it, with their names for it."""
    found: list[tuple[Op, str]] = []
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        for op in (use.operation for use in current.uses):
            if isinstance(op, Movement) and current in op.data:
                pending += [result for result in op.results if result not in seen]
                seen.update(op.results)
            elif isinstance(op, Op):
                slots = zip(op.get_irdl_definition().operands, op.inputs, strict=False)
                found += [(op, name) for (name, _), operand in slots if operand is current]
    return found


def _quantizer(op: Op) -> Quantization | None:
    if isinstance(op, torch.QuantizeOp):
        return op.quant
    if isinstance(op, qint.QuantizeOp):
        return Quantization(op.scale, op.zero_point.astype(dtype_of(op.result)))
    if isinstance(op, QuantizeLinearOp) and (scale := constant_value(op.scale)) is not None:
        return (
            None if op.block_size else op.quantization(None, scale, constant_value(op.zero_point))
        )
    return None


def _sample(port: Port, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    readers = _readers(port.value)
    roles = {role for _, role in readers}
    if not is_float(port.dtype):
        if is_integer(port.dtype) and port.dtype.itemsize <= 2:
            low, high = integer_range(port.dtype)
            middle = (low + high + 1) // 2
            if roles and all(role.endswith("zero_point") for role in roles):
                low, high = middle - (high - low) // 16, middle + (high - low) // 16
        else:
            # Wide integers are sums, or else indices and masks, for which 0 and 1 are safe.
            is_sum = roles & {"bias", "c", "x"} and port.dtype == np.int32
            low, high = (-1000, 1000) if is_sum else (0, 1)
        return random.integers(low, high, shape, endpoint=True)
    if any(role.endswith("scale") for role in roles):
        return random.uniform(0.01, 0.03, shape) * (16 if "y_scale" in roles else 1)
    quant = next(filter(None, (_quantizer(op) for op, _ in readers)), None)
    if quant is None or not is_integer(quant.dtype):
        return random.standard_normal(shape)
    if not all(broadcasts_to(p.shape, shape) for p in (quant.scale, quant.zero_point)):
        quant = quant.map(lambda parameter: parameter.reshape(-1)[0, ...])
    low, high = quant.code_range
    codes = random.uniform(low - 2, high + 2, shape)
    # Some land on a tie, where rounding rules differ.
    codes = np.where(random.random(shape) < 0.125, np.floor(codes) + 0.5, codes)
    return (codes - quant.zero_point.astype(np.float64)) * quant.real_scale
