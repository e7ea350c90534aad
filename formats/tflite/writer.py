"""A module in QDQ form as a .tflite file, for the peers that read nothing else."""

from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.interfaces import Clamps
from ...dialects.locations import label
from ...dialects.onnx import elementwise, layers
from ...dialects.onnx.moves import data_of, is_move
from ...dialects.onnx.quantized import DequantizeLinearOp, QuantizeLinearOp
from ...dialects.program import body_ops, entry, input_ports, output_ports
from ...dialects.shared import Windowed
from ...dialects.tensors import dtype_of
from ...errors import Unsupported
from ...numerics.arrays import is_float
from ...numerics.quantization import Quantization
from .graph import Tensor, plain_order, stored_shape
from .layer_writers import CHANNELS_LAST, LAYERS, MOVES, Fused, Writing, static_shape
from .places import File, Place

_ACTIVATIONS: dict[tuple[float, ...], str] = {
    (0, np.inf): "RELU",
    (0, 6): "RELU6",
    (-1, 1): "RELU_N1_TO_1",
}


def export_tflite(module: ModuleOp, keeps_layout: bool = True) -> File:
    """Raises `Unsupported`, naming the first op that has no such form.

    Without `keeps_layout`, images go in and out as NHWC, so that a layer needs no transposes.
    """
    function = entry(module)
    out = Writing(function)
    is_image = not keeps_layout and any(isinstance(op, Windowed) for op in body_ops(function))
    for port in input_ports(function):
        shape, quant = static_shape(port.value), _grid_of_codes(out, port.value)
        order = CHANNELS_LAST if is_image and len(shape) == 4 else plain_order(len(shape))
        tensor = out.tensor(stored_shape(shape, order), dtype_of(port.value), quant, order)
        out.tensors[port.value] = tensor
        out.graph.inputs.append(tensor.index)
        out.graph.tensors[tensor.index].name = port.name
    for op in body_ops(function):
        if op.result in out.varying:
            try:
                _write(out, op)
            except Unsupported as error:
                raise Unsupported(f"{op.name} '{label(op)}': {error}") from None
    # A dequantized value shares the tensor of its codes.
    places = {
        value: Place(tensor.index, tensor.order)
        for value, tensor in out.tensors.items()
        if tensor.dtype == dtype_of(value)
    }
    for port in output_ports(function):
        y = out.read(port.value)
        y = out.laid_out(y) if keeps_layout else y
        if y.dtype != dtype_of(port.value):
            y = out.operator(
                "DEQUANTIZE", [y], out.tensor(y.shape, dtype_of(port.value), None, y.order)
            )
        places[port.value] = Place(y.index, y.order)
        out.graph.outputs.append(y.index)
        if y.index not in out.graph.inputs:
            out.graph.tensors[y.index].name = port.name
    return File(out.finish(), places)


def _grid_of_codes(out: Writing, value: SSAValue) -> Quantization | None:
    """A file states a grid with the codes, so it is that of the first dequantize to read them."""
    if is_float(dtype_of(value)):
        return None
    for user in (use.operation for use in value.uses):
        if isinstance(user, DequantizeLinearOp) and user.x is value:
            return out.grid(user)
        moves_it = isinstance(user, Op) and is_move(user) and value in data_of(user)
        if moves_it and (found := _grid_of_codes(out, user.results[0])):
            return found
    return None


def _write(out: Writing, op: Op) -> None:
    """Float arithmetic waits for the quantize that ends its layer."""
    if isinstance(op, QuantizeLinearOp):
        out.tensors[op.result] = _layer(out, op.x, out.grid(op))
    elif isinstance(op, DequantizeLinearOp):
        codes, quant = out.read(op.x), out.grid(op)
        if not (codes.quant and quant.is_per_tensor and quant.same_grid(codes.quant)):
            raise Unsupported("its codes do not have one scale and zero point throughout")
        out.tensors[op.result] = codes
    elif type(op) in MOVES and op.source in out.tensors and len(op.results) == 1:
        out.tensors[op.result] = MOVES[type(op)](out, op)
    elif not is_float(dtype_of(op.result)) or not (type(op) in LAYERS or isinstance(op, Clamps)):
        raise Unsupported("it is not written to .tflite files here")


def _layer(out: Writing, value: SSAValue, quant: Quantization) -> Tensor:
    if not quant.is_per_tensor or quant.dtype.name not in ("int8", "uint8", "int16"):
        raise Unsupported("its codes do not have 8 or 16 bits, and one scale")
    fused = Fused(quant)
    if isinstance(op := value.owner, Clamps):
        fused, value = replace(fused, activation=_activation(out, op)), op.x
    if value in out.tensors:
        x = out.tensors[value]
        if fused.activation == "NONE" and x.quant and x.quant.same_grid(quant):
            return x
        if fused.activation == "NONE":
            return out.operator("QUANTIZE", [x], out.result(value, quant, x.order))
        x = out.codes(value, quant)
        return out.operator(fused.activation, [x], out.result(value, quant, x.order))
    op = value.owner
    if isinstance(op, elementwise.AddOp):
        for product, bias in (op.operands, reversed(op.operands)):
            if isinstance(product.owner, layers.MatMulOp) and bias not in out.varying:
                if static_shape(product) != static_shape(value):
                    raise Unsupported("its bias has more axes than its product")
                return LAYERS[layers.MatMulOp](out, product.owner, replace(fused, bias=bias))
    if not isinstance(op, Op) or type(op) not in LAYERS:
        raise Unsupported("it ends no quantized layer that a .tflite file holds")
    try:
        return LAYERS[type(op)](out, op, fused)
    except Unsupported as error:
        raise Unsupported(f"it ends {op.name}, and {error}") from None


def _activation(out: Writing, op: Clamps) -> str:
    limits = op.bounds(out.known) or ()
    if limits not in _ACTIVATIONS:
        raise Unsupported(f"no activation clamps to {list(limits)}")
    return _ACTIVATIONS[limits]
