"""PyTorch's ops on quantized tensors, whether a TorchScript graph or torch-mlir's text has them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import qint, torch
from ...dialects.base import Op
from ...dialects.onnx.layers import GlobalAveragePoolOp
from ...dialects.shared import Averaging
from ...dialects.tensors import dtype_of, rank_of, retyped, tensor_type
from ...errors import Error
from ...numerics.arrays import Array, DType, along, integer_range, normalize_axis
from ...numerics.quantization import Quantization
from ..building.problems import Refused
from .aten import Translator, translation
from .aten_builder import known

# By the numbers of PyTorch's `ScalarType`. The last is torch-mlir's addition.
CODE_TYPES = {12: np.int8, 13: np.uint8, 14: np.int32, 27: np.int16}

# These mean: dequantize, apply the float op of the same name, and quantize again.
_ON_REAL_VALUES = {
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "t"),
    *("permute", "transpose", "contiguous", "clone", "detach", "alias", "expand", "dropout"),
    *("slice", "select", "chunk", "split", "split_with_sizes", "cat", "stack"),
    *("pad", "constant_pad_nd"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "upsample_nearest1d", "upsample_nearest2d"),
    *("relu", "mean", "sigmoid", "hardsigmoid", "tanh"),
}
# PyTorch gives their results fixed parameters, not those of the operand.
_OWN_GRIDS = {"aten.sigmoid", "aten.hardsigmoid", "aten.tanh"}


@dataclass(frozen=True)
class Quantized:
    """A quantized tensor. As in PyTorch, its scale is float64 until an op uses it."""

    codes: SSAValue
    quant: Quantization


@dataclass(frozen=True)
class Varying:
    """A quantized tensor whose parameters are not constants: of rank 0, or vectors along `axis`."""

    codes: SSAValue
    scale: SSAValue
    zero_point: SSAValue
    axis: int


@dataclass(frozen=True)
class Packed:
    """The parameters of a quantized convolution or linear layer."""

    weight: Array
    quant: Quantization
    bias: Array | None
    geometry: dict[str, Any]


def codes_of(x: Any) -> Any:
    """The codes of a quantized tensor. Any other value stands for itself."""
    return x.codes if isinstance(x, Quantized | Varying) else x


def quantization(scale: Any, zero_point: Any, dtype: DType) -> Quantization:
    zero_points, (low, high) = np.asarray(zero_point), integer_range(dtype)
    if zero_points.dtype.kind not in "iu" or ((zero_points < low) | (zero_points > high)).any():
        raise Error(f"a zero point is not among the {dtype} codes")
    return Quantization(np.asarray(scale, np.float64), zero_points.astype(dtype))


def conv_geometry(
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> dict[str, Any]:
    geometry = {"strides": stride, "pads": [*padding] * 2, "dilations": dilation, "group": groups}
    return geometry | ({"transposed": True, "output_padding": output_padding} if transposed else {})


def _narrow(quant: Quantization) -> Quantization:
    with np.errstate(over="ignore"):
        return replace(quant, scale=quant.scale.astype(np.float32))


def _narrow_if_exact(quant: Quantization) -> Quantization:
    """QNNPACK takes a bias's scale from the float64 scales."""
    return _narrow(quant) if np.array_equal(_narrow(quant).scale, quant.scale) else quant


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_map_tensors(function, item) for item in cast(Sequence[Any], value)]
    return function(value)


def _packet(name: str) -> str:
    """An op's name without its overload and without the mark of working in place."""
    return ".".join(name.split(".")[:2]).removesuffix("_")


def supports(name: str) -> bool:
    return _packet(name) in _PACKING | _ON_QUANTIZED or translation(name) is not None


class QuantizedTranslator(Translator):
    """Also translates the ops that make or take a `Quantized`."""

    result_quant: Quantization | None = None
    """The parameters that PyTorch gives the next op's result, if they are known."""
    channels_last = False
    """Whether PyTorch lays the next op's result out with the channels innermost."""
    mixed_layouts = False
    """Whether an operand of the next add is not laid out as its result is."""

    @cached_property
    def laid_channels_last(self) -> set[SSAValue]:
        """The earlier results that PyTorch laid out so."""
        return set()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        operands: list[Any] = []
        _map_tensors(operands.append, args)
        packet = _packet(name)
        first = next((x for x in operands if isinstance(x, Quantized | Varying)), None)
        translate = _PACKING.get(packet) or (first and _ON_QUANTIZED.get(packet))
        if not (translate or first):
            return super().call(name, *args, **kwargs)
        if not self.holds_unknown(args):
            with self.graph.problems.collect(name, self.location), suppress(Refused):
                if translate:
                    return self._apply(translate, args, kwargs)
                if isinstance(first, Quantized) and packet.removeprefix("aten.") in _ON_REAL_VALUES:
                    return self.on_real_values(name, first, *args, **kwargs)
                raise Error("it is not supported on quantized tensors")
        return self.graph.unknown

    def float_op(self, name: str, *args: Any, **kwargs: Any) -> Any:
        result = super().call(name, *_map_tensors(self.dequantize, args), **kwargs)
        if result is self.graph.unknown:
            raise Refused
        return result

    def fuse(
        self, kind: type[Op], operands: Sequence[SSAValue | None], y: Quantization, **given: Any
    ) -> Quantized:
        narrow = _narrow_if_exact if issubclass(kind, torch.Weighted) else _narrow
        quants = {k: narrow(v) for k, v in given.items() if isinstance(v, Quantization)}
        return Quantized(self.insert(kind, operands, **given | quants, y_quant=narrow(y)).result, y)

    def quantize(self, x: SSAValue, quant: Quantization) -> Quantized:
        return Quantized(self.insert(torch.QuantizeOp, [x], quant=_narrow(quant)).result, quant)

    def dequantize(self, x: Any) -> Any:
        if not isinstance(x, Quantized):
            return x
        real = retyped(x.codes, np.float32)
        return self.insert(torch.DequantizeOp, [x.codes], real, quant=_narrow(x.quant)).result

    def on_real_values(self, name: str, like: Quantized, *args: Any, **kwargs: Any) -> Any:
        """Fusion turns these three steps back into an op on codes."""
        if not like.quant.is_per_tensor:
            raise Error("it is not supported on tensors that are quantized per channel")
        if self.result_quant is None and _packet(name) in _OWN_GRIDS and like is args[0]:
            raise Error("it is not supported on quantized tensors where PyTorch does not run it")
        real = self.float_op(name, *args, **kwargs)
        quant = self.result_quant or like.quant
        return _map_tensors(lambda part: self.quantize(part, quant), real)


def _parameters(x: SSAValue, dtype: DType, scale: Any, zero_point: Any, axis: int) -> Quantization:
    quant, rank = (
        quantization(known(scale, "the scale"), known(zero_point, "the zero point"), dtype),
        rank_of(x),
    )
    return quant.map(lambda values: along(values, normalize_axis(axis, rank), rank))


def code_type(number: int) -> DType:
    if number not in CODE_TYPES:
        raise Error(f"element type {number} is not qint8, quint8, qint16 or qint32")
    return np.dtype(CODE_TYPES[number])


def _per_tensor(scale: Any, zero_point: Any, dtype: DType) -> Quantization:
    return quantization(
        known(scale, "the scale").item(), int(known(zero_point, "the zero point").item()), dtype
    )


def _quantize_per_tensor(
    t: QuantizedTranslator, x: SSAValue, scale: Any, zero_point: Any, dtype: int
) -> Quantized:
    return t.quantize(x, _per_tensor(scale, zero_point, code_type(dtype)))


def _quantize_per_channel(
    t: QuantizedTranslator, x: SSAValue, scale: Any, zero_point: Any, axis: int, dtype: int
) -> Quantized:
    return t.quantize(x, _parameters(x, code_type(dtype), scale, zero_point, axis))


def _int_repr(_: QuantizedTranslator, x: Quantized | SSAValue) -> SSAValue:
    return codes_of(x)


def _make(
    t: QuantizedTranslator, x: Any, scale: Any, zero_point: Any, axis: int | None = None
) -> Quantized:
    codes = codes_of(x)
    if axis is None:
        return Quantized(codes, _per_tensor(scale, zero_point, dtype_of(codes)))
    return Quantized(codes, _parameters(codes, dtype_of(codes), scale, zero_point, axis))


def _layer(
    t: QuantizedTranslator, x: Quantized, packed: Packed, scale: float, zero_point: int, **relu: Any
) -> Quantized:
    weight, w_quant, bias = packed.weight, packed.quant, packed.bias
    if packed.geometry:
        kind = torch.ConvOp
        bias = bias if bias is None else along(bias, 1, weight.ndim)
    else:
        kind, weight, w_quant = torch.MatMulOp, weight.T, w_quant.map(np.ravel)
        w_quant = w_quant if packed.quant.scale.ndim else packed.quant
    operands = [x.codes, t.constant(weight), None if bias is None else t.constant(bias)]
    y = quantization(scale, zero_point, x.quant.dtype)
    return t.fuse(kind, operands, y, x_quant=x.quant, w_quant=w_quant, **packed.geometry, **relu)


def _binary(
    kind: type[Op], t: QuantizedTranslator, a: Quantized, b: Any, *output: Any, **given: Any
) -> Quantized:
    if not isinstance(b, Quantized) or len(output) != 2:
        raise Error("only the form with two quantized tensors is supported")
    if kind is torch.AddOp and t.channels_last:
        given["channels_last"] = True
    if kind is torch.AddOp and t.mixed_layouts:
        given["other_kernel"] = True
    y = _per_tensor(output[0], output[1], a.quant.dtype)
    return t.fuse(kind, [a.codes, b.codes], y, a_quant=a.quant, b_quant=b.quant, **given)


def _average(name: str, t: QuantizedTranslator, x: Quantized, *args: Any) -> Quantized:
    """The float op is built only to learn its window."""
    body, last = t.graph.body, t.graph.body.last_op
    pool = t.float_op(name, x, *args).owner
    is_pool = isinstance(pool, Averaging | GlobalAveragePoolOp)
    if not is_pool or not isinstance(pool.operands[0].owner, torch.DequantizeOp):
        raise Error("a quantized pool needs a batch axis and windows of one size")
    geometry = pool.geometry(torch.AveragePoolOp) if isinstance(pool, Averaging) else {}
    while body.last_op and body.last_op is not last:
        body.erase_op(body.last_op)
    geometry["other_kernel"] = x.codes not in t.laid_channels_last or bool(
        geometry and "adaptive" in name
    )
    return t.fuse(torch.AveragePoolOp, [x.codes], x.quant, x_quant=x.quant, **geometry)


def _clamp(t: QuantizedTranslator, x: Quantized, low: float | None, high: float | None) -> Any:
    """PyTorch clamps the codes to the codes of the bounds, so these are moved onto its grid."""
    scale, zero_point = np.float32(x.quant.scale.item()), int(x.quant.zero_point.item())

    def on_grid(bound: float) -> float:
        steps = np.float32(float(np.float32(bound)) * float(1 / scale) + zero_point)
        return float((np.rint(steps) - zero_point) * scale)

    bounds = [None if bound is None else on_grid(bound) for bound in (low, high)]
    return t.on_real_values("aten.clamp", x, x, *bounds)


def _relu6(t: QuantizedTranslator, x: Quantized, _inplace: bool = False) -> Any:
    return _clamp(t, x, 0, 6)


def _regridded(x: Quantized, scale: float | None, zero_point: int | None) -> Quantized:
    """With the parameters that an op is given for its result."""
    if scale is None or not x.quant.is_per_tensor:
        return x
    return replace(x, quant=_per_tensor(scale, zero_point, x.quant.dtype))


def _activation(name: str, t: QuantizedTranslator, x: Quantized, *output: Any) -> Any:
    return t.on_real_values(name, _regridded(x, *output), x)


def _leaky_relu(
    t: QuantizedTranslator, x: Quantized, slope: float, _inplace: bool, *output: Any
) -> Any:
    return t.on_real_values("aten.leaky_relu", _regridded(x, *output), x, slope)


def _dropout(t: QuantizedTranslator, x: Quantized, _scale: float, _zero: int, *mode: Any) -> Any:
    return t.on_real_values("aten.dropout", x, x, *mode)


def _cat(t: QuantizedTranslator, parts: Sequence[Quantized], axis: int, *output: Any) -> Any:
    return t.on_real_values("aten.cat", _regridded(parts[0], *output), parts, axis)


def _cat_relu(t: QuantizedTranslator, parts: Sequence[Quantized], axis: int, *output: Any) -> Any:
    return _clamp(t, _cat(t, parts, axis, *output), 0, None)


def _only_zero_point(t: QuantizedTranslator, x: Any) -> SSAValue:
    if isinstance(x, Quantized) and x.quant.is_per_tensor:
        return t.constant(x.quant.zero_point.reshape(()))
    if isinstance(x, Varying) and not rank_of(x.zero_point):
        return x.zero_point
    raise Error("both operands must be quantized per tensor, or neither")


def _sums(
    kind: type[Op], t: QuantizedTranslator, x: Any, w: Any, bias: Any = None, **geometry: Any
) -> SSAValue:
    """torch-mlir's products of quantized tensors: int32 sums, to which the text gives a scale."""
    zero_points = [_only_zero_point(t, q) for q in (x, w)]
    if bias is not None:
        bias = codes_of(bias)
        if dtype_of(bias) != np.int32:
            raise Error(f"quantized operands need an int32 bias, not {dtype_of(bias)}")
        bias = t.float_op("aten.reshape", bias, [-1, *[1] * (rank_of(w.codes) - 2)])
    operands = [x.codes, w.codes, *zero_points, bias]
    draft = kind.of(operands, tensor_type((), np.int32), **geometry)
    shape = draft.infer_shape(*draft.operand_shapes()) or ()
    draft.erase()
    return t.insert(kind, operands, tensor_type(shape, np.int32), **geometry).result


def _convolution(t: QuantizedTranslator, x: Any, w: Any, bias: Any, *window: Any) -> SSAValue:
    return _sums(qint.ConvOp, t, x, w, bias, **conv_geometry(*window))


_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")
_POOLS = [f"aten.{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)]

_PACKING: dict[str, Callable[..., Any]] = {
    "aten.quantize_per_tensor": _quantize_per_tensor,
    "aten.quantize_per_channel": _quantize_per_channel,
    "aten._make_per_tensor_quantized_tensor": _make,
    "aten._make_per_channel_quantized_tensor": _make,
    "aten.int_repr": _int_repr,
    "aten.dequantize": QuantizedTranslator.dequantize,
}
_ON_QUANTIZED: dict[str, Callable[..., Any]] = {
    **{f"quantized.{layer}": _layer for layer in _LAYERS},
    **{f"quantized.{layer}_relu": partial(_layer, min=0.0) for layer in _LAYERS},
    **{f"quantized.conv_transpose{rank}d": _layer for rank in (1, 2, 3)},
    **{pool: partial(_average, pool) for pool in _POOLS},
    "quantized.add": partial(_binary, torch.AddOp),
    "quantized.add_relu": partial(_binary, torch.AddOp, min=0.0),
    "quantized.mul": partial(_binary, torch.MulOp),
    "quantized.mul_relu": partial(_binary, torch.MulOp, min=0.0),
    "quantized.cat": _cat,
    "quantized.cat_relu": _cat_relu,
    "quantized.hardswish": partial(_activation, "aten.hardswish"),
    "quantized.leaky_relu": _leaky_relu,
    "quantized.dropout": _dropout,
    "quantized.sigmoid": partial(_activation, "aten.sigmoid"),
    "quantized.relu6": _relu6,
    "aten.relu6": _relu6,
    "aten.hardtanh": _clamp,
    "aten.clamp": _clamp,
    "aten.convolution": _convolution,
    **{f"aten.{name}": partial(_sums, qint.MatMulOp) for name in ("mm", "bmm", "matmul")},
}
