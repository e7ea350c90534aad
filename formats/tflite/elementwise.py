"""Ops that work element by element, and those that reduce or normalize along axes."""

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.tensors import dtype_of
from ...errors import Error
from ...numerics.arrays import DType, integer_range
from ..building.builder import int64s
from .layer import Layer, Order, activation_grid, reads

_UNARY = {
    "ABS": "Abs", "CEIL": "Ceil", "COS": "Cos", "ELU": "Elu", "EXP": "Exp", "FLOOR": "Floor",
    "HARD_SWISH": "HardSwish", "LOG": "Log", "LOGICAL_NOT": "Not", "LOGISTIC": "Sigmoid",
    "NEG": "Neg", "SIGN": "Sign", "SIN": "Sin", "SQRT": "Sqrt", "TANH": "Tanh", "ROUND": "Round",
}  # fmt: skip
_ARITHMETIC = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}
_BINARY = {
    "POW": "Pow", "PRELU": "PRelu", "LOGICAL_AND": "And", "LOGICAL_OR": "Or",
    "BITWISE_XOR": "BitwiseXor",
}  # fmt: skip
_COMPARISONS = {
    "EQUAL": "Equal", "NOT_EQUAL": "Equal", "LESS": "Less", "LESS_EQUAL": "LessOrEqual",
    "GREATER": "Greater", "GREATER_EQUAL": "GreaterOrEqual",
}  # fmt: skip
_REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_PROD": "ReduceProd"}
_EXTREMES = {
    "REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin",
    "REDUCE_ANY": "ReduceMax", "REDUCE_ALL": "ReduceMin",
}  # fmt: skip
_SMALLEST_NORM = 1e-6


def _operand(layer: Layer) -> tuple[SSAValue, Order]:
    order = layer.order(0)
    return layer.real(0, order), order


def _operands(layer: Layer) -> tuple[SSAValue, SSAValue, Order]:
    order = layer.order(0, 1)
    return layer.real(0, order), layer.real(1, order), order


@reads(*_UNARY)
def _unary(layer: Layer) -> None:
    x, order = _operand(layer)
    layer.give_real(layer.emit(_UNARY[layer.kind], x), order)


@reads("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def _clamp(layer: Layer) -> None:
    layer.require_scale(0)
    layer.give_real(*_operand(layer), layer.kind)


@reads("QUANTIZE")
def _quantize(layer: Layer) -> None:
    """Unlike the other kernels, this one heeds the scale of 32-bit codes."""
    order, source, grid = layer.order(0), layer.input(0), layer.output.grid
    if not grid or (source.dtype.kind != "f" and not source.grid):
        raise Error("a scale is missing")
    x = layer.real(0, order, source.grid)
    if activation_grid(layer.output):
        return layer.give_real(x, order)
    if grid.scale.ndim or layer.output.dtype != np.int32:
        raise Error("a wide result must be int32 with one scale")
    # ONNX cannot quantize to 32 bits.
    steps = layer.emit("Div", layer.cast(x, np.float64), grid.scale.astype(np.float64))
    codes = layer.emit("Add", layer.emit("Round", steps), grid.zero_point.astype(np.float64))
    limits = (np.array(limit, np.float64) for limit in integer_range(layer.output.dtype))
    layer.give(layer.cast(layer.emit("Clip", codes, *limits), np.int32), order)


@reads("DEQUANTIZE")
def _dequantize(layer: Layer) -> None:
    source, result = layer.input(0), layer.output
    if source.data is not None and source.dtype == np.float16 and result.dtype == np.float32:
        result.data = source.data.astype(np.float32)  # So it is a weight like any other.
        return
    x, order = _operand(layer)
    if dtype_of(x).kind != "f":
        raise Error("its operand has no scale")
    layer.give(layer.cast(x, np.float32), order)


@reads("CAST")
def _cast(layer: Layer) -> None:
    layer.options("Cast").pass_over("inDataType", "outDataType")  # The kernels go by the tensors.
    order, dtype = layer.order(0), layer.output.dtype
    x = layer.codes(0, order)
    if dtype_of(x).kind == "f" and dtype.kind in "iu":
        return layer.give(_saturated(layer, x, dtype), order)
    if dtype == np.float16 and dtype_of(x) == np.float64:
        x = layer.cast(x, np.float32)  # The kernel rounds twice.
    layer.give(layer.cast(x, dtype), order)


def _saturated(layer: Layer, x: SSAValue, dtype: DType) -> SSAValue:
    """Floats as integers. ONNX leaves open what LiteRT saturates, and NaN is the largest there."""
    emit, (low, high) = layer.emit, integer_range(dtype)
    wide = np.promote_types(np.promote_types(dtype, np.float32), dtype_of(x))
    x, end = layer.cast(x, wide), np.array(high + 1, wide)
    fits, below_end = emit("Less", x, end), np.asarray(np.nextafter(end, np.zeros_like(end)))
    y = layer.cast(emit("Where", fits, emit("Max", x, np.array(low, wide)), below_end), dtype)
    return y if int(below_end) == high else emit("Where", fits, y, np.array(high, dtype))


@reads("LEAKY_RELU")
def _leaky_relu(layer: Layer) -> None:
    x, order = _operand(layer)
    layer.give_real(layer.emit("LeakyRelu", x, alpha=layer.options("LeakyRelu").alpha), order)


@reads("GELU")
def _gelu(layer: Layer) -> None:
    x, order = _operand(layer)
    form = "tanh" if layer.options("Gelu").approximate else "none"
    layer.give_real(layer.emit("Gelu", x, approximate=form), order)


@reads("RSQRT")
def _rsqrt(layer: Layer) -> None:
    x, order = _operand(layer)
    root = layer.emit("Sqrt", layer.cast(x, np.float32) if dtype_of(x) == np.float16 else x)
    layer.give_real(layer.cast(layer.emit("Reciprocal", root), dtype_of(x)), order)


@reads("SQUARE")
def _square(layer: Layer) -> None:
    x, order = _operand(layer)
    layer.give_real(layer.emit("Mul", x, x), order)


@reads(*_ARITHMETIC)
def _arithmetic(layer: Layer) -> None:
    a, b, order = _operands(layer)
    name = _ARITHMETIC[layer.kind]
    options = layer.options(name)
    options.pass_over("potScaleInt16")  # It chooses a kernel, which is the target's business.
    layer.give_real(layer.emit(name, a, b), order, options.fusedActivationFunction)


@reads(*_BINARY)
def _binary(layer: Layer) -> None:
    if layer.kind == "PRELU":
        layer.require_scale(0)
    a, b, order = _operands(layer)
    layer.give_real(layer.emit(_BINARY[layer.kind], a, b), order)


@reads("ADD_N")
def _add_n(layer: Layer) -> None:
    order = layer.order(0)
    total = layer.real(0, order)
    for index in range(1, len(layer.op.inputs)):
        total = layer.emit("Add", total, layer.real(index, order))
    layer.give_real(total, order)


@reads("SQUARED_DIFFERENCE")
def _squared_difference(layer: Layer) -> None:
    a, b, order = _operands(layer)
    difference = layer.emit("Sub", a, b)
    layer.give_real(layer.emit("Mul", difference, difference), order)


@reads("FLOOR_DIV", "FLOOR_MOD")
def _floored(layer: Layer) -> None:
    emit, order = layer.emit, layer.order(0, 1)
    a, b = layer.codes(0, order), layer.codes(1, order)
    if dtype_of(a).kind != "f":
        y = emit("Mod", a, b)
        if layer.kind == "FLOOR_DIV":  # `a - y` may overflow, so the truncated quotient is mended.
            quotient = emit("Div", a, b)
            is_floor = emit("Equal", y, emit("Sub", a, emit("Mul", quotient, b)))
            y = emit("Sub", quotient, layer.cast(emit("Not", is_floor), dtype_of(a)))
    elif layer.kind == "FLOOR_DIV":  # A float32 quotient may round up to the next whole number.
        quotient = emit("Div", layer.cast(a, np.float64), layer.cast(b, np.float64))
        y = layer.cast(emit("Floor", quotient), dtype_of(a))
    else:
        rest, zero = emit("Mod", a, b, fmod=1), np.zeros((), dtype_of(a))
        opposed = emit("Less", emit("Mul", emit("Sign", rest), emit("Sign", b)), zero)
        y = emit("Where", opposed, emit("Add", rest, b), rest)
    layer.give(y, order)


@reads("MAXIMUM", "MINIMUM")
def _extreme(layer: Layer) -> None:
    """The kernels compare the codes, whatever their scales."""
    order = layer.order(0, 1)
    a, b = layer.codes(0, order), layer.codes(1, order)
    layer.give(layer.emit("Max" if layer.kind == "MAXIMUM" else "Min", a, b), order)


@reads(*_COMPARISONS)
def _compare(layer: Layer) -> None:
    order, grid = layer.order(0, 1), activation_grid(layer.input(0))
    take = layer.codes if grid and grid.same(layer.input(1).grid) else layer.real
    y = layer.emit(_COMPARISONS[layer.kind], take(0, order), take(1, order))
    layer.give(layer.emit("Not", y) if layer.kind == "NOT_EQUAL" else y, order)


@reads("SELECT", "SELECT_V2")
def _select(layer: Layer) -> None:
    condition, rank = layer.codes(0), len(layer.shape(1))
    if layer.kind == "SELECT" and len(layer.shape(0)) == 1 < rank:  # It chooses whole rows.
        condition = layer.emit("Unsqueeze", condition, int64s(range(1, rank)))
    layer.give(layer.emit("Where", condition, layer.codes(1), layer.codes(2)))


@reads("SOFTMAX", "LOG_SOFTMAX")
def _softmax(layer: Layer) -> None:
    layer.require_scale(0)
    x = layer.real(0)
    if layer.kind == "LOG_SOFTMAX":
        return layer.give_real(layer.emit("LogSoftmax", x, axis=-1))
    dtype = dtype_of(x)
    if (beta := layer.options("Softmax").beta) != 1:  # A float16 product would lose digits.
        x = layer.emit("Mul", layer.cast(x, np.float32), np.array(beta, np.float32))
    layer.give_real(layer.cast(layer.emit("Softmax", x, axis=-1), dtype))


@reads("L2_NORMALIZATION")
def _l2_normalization(layer: Layer) -> None:
    emit, x = layer.emit, layer.real(0)
    if layer.output.grid:
        y = emit("LpNormalization", x, axis=-1, p=2)
    else:
        norm = emit("ReduceL2", x, int64s([-1]))
        y = emit("Div", x, emit("Max", norm, np.array(_SMALLEST_NORM, np.float32)))
    layer.give_real(y, (), layer.options("L2Norm").fusedActivationFunction)


def _without(order: Order, axes: list[int]) -> Order:
    """The order that is left when the axes at these places go."""
    kept = [axis for place, axis in enumerate(order) if place not in axes]
    return tuple(map(sorted(kept).index, kept))


@reads(*_REDUCTIONS, *_EXTREMES)
def _reduce(layer: Layer) -> None:
    order, rank, keeps = layer.order(0), len(layer.shape(0)), layer.options("Reducer").keepDims
    axes = sorted({layer.axis(axis, order, rank) for axis in layer.integers(1) if rank})
    settings = {"keepdims": int(keeps)} | ({} if axes else {"noop_with_empty_axes": 1})
    left = order if keeps else _without(order, axes)
    if layer.kind in _REDUCTIONS:
        layer.require_scale(0)
        y = layer.emit(_REDUCTIONS[layer.kind], layer.real(0, order), int64s(axes), **settings)
        return layer.give_real(y, left)
    x = layer.codes(0, order)
    wide = layer.cast(x, np.int32) if dtype_of(x) == np.int16 else x  # ONNX reduces no int16.
    y = layer.emit(_EXTREMES[layer.kind], wide, int64s(axes), **settings)
    layer.give(layer.cast(y, dtype_of(x)), left)


@reads("ARG_MAX", "ARG_MIN")
def _arg_extreme(layer: Layer) -> None:
    order = layer.order(0)
    axis = layer.axis(layer.integers(1, 1)[0], order, len(layer.shape(0)))
    name = "ArgMax" if layer.kind == "ARG_MAX" else "ArgMin"
    layer.require_result_type(name, "outputType")
    x = layer.codes(0, order)
    x = layer.cast(x, np.uint8) if dtype_of(x) == np.bool_ else x
    y = layer.emit(name, x, axis=axis, keepdims=0)
    layer.give(layer.cast(y, layer.output.dtype), _without(order, [axis]))


@reads("TOPK_V2")
def _top_k(layer: Layer) -> None:
    values, indices = layer.emit_all("TopK", 2, layer.codes(0), int64s(layer.integers(1, 1)))
    layer.give(values)
    layer.give(layer.cast(indices, layer.op.outputs[-1].dtype), output=1)


@reads("CUMSUM")
def _cumulative_sum(layer: Layer) -> None:
    options, axis = layer.options("Cumsum"), int64s(layer.integers(1, 1)[0])
    settings = {"exclusive": int(options.exclusive), "reverse": int(options.reverse)}
    layer.give_real(layer.emit("CumSum", layer.real(0), axis, **settings))
