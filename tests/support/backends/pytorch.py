"""PyTorch's quantized engines."""

import warnings

import numpy as np

from .cases import Refused


def _quantized(torch, tensor):
    codes = torch.from_numpy(tensor.values)
    if not tensor.scale.ndim:
        scale = float(tensor.scale)
        return torch._make_per_tensor_quantized_tensor(codes, scale, int(tensor.zero_point))
    scales = torch.from_numpy(tensor.scale.astype(np.float64))
    zero_points = torch.from_numpy(np.full(scales.shape, tensor.zero_point, np.int64))
    return torch._make_per_channel_quantized_tensor(codes, scales, zero_points, 0)


def _quantize(torch, case):
    x, y = torch.from_numpy(case.x.values), _quantized(torch, case.y)
    if case.y.scale.ndim:
        parameters = y.q_per_channel_scales(), y.q_per_channel_zero_points(), 0
        return torch.quantize_per_channel(x, *parameters, y.dtype)
    if not case.window:
        return torch.quantize_per_tensor(x, y.q_scale(), y.q_zero_point(), y.dtype)
    import torch.ao.quantization.fx._decomposed

    info = np.iinfo(case.y.dtype)
    grid = y.q_scale(), y.q_zero_point(), info.min, info.max, y.int_repr().dtype
    return torch.ops.quantized_decomposed.quantize_per_tensor(x, *grid)


def _padded(torch, x, window):
    """The input and its padding. PyTorch pads both sides alike, or else in an op of its own."""
    before, after = np.reshape(window["pads"], (2, -1)).tolist()
    if before == after:
        return x, before
    widths = [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
    return torch.nn.functional.pad(x, widths), [0] * len(before)


def _pool(torch, case, x):
    window, functions, axes = case.window, torch.nn.functional, x.ndim - 2
    kind = "avg" if case.op == "pool" else "max"
    if not window:
        return getattr(functions, f"adaptive_{kind}_pool{axes}d")(x, 1)
    options = {"ceil_mode": window.get("ceil_mode", False)}
    if kind == "avg":
        options["count_include_pad"] = window.get("count_include_pad", False)
    else:
        options["dilation"] = window.get("dilations", 1)
    geometry = window["kernel_shape"], window["strides"], window["pads"][:axes]
    return getattr(functions, f"{kind}_pool{axes}d")(x, *geometry, **options)


def _apply(torch, case, suffix):
    """`suffix` names the op's variant with a Relu."""
    ops, window = torch.ops.quantized, case.window
    if case.op == "quantize":
        return _quantize(torch, case)
    y = () if case.y.scale is None else (float(case.y.scale), case.y.zero_point)
    inputs = [_quantized(torch, tensor) for tensor in case.inputs]
    if (case.op == "pool" and inputs[0].ndim == 4) or window.get("channels_last"):
        # As a convolution leaves them.
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    x = inputs[0]
    if case.op == "dequantize":
        return x.dequantize()
    if case.op == "requantize":  # A concatenation is the op that changes the grid.
        x = x if case.y is case.x else ops.cat([x], 1, *y)
        return x.relu() if suffix else x
    if case.op == "Resize":
        return torch.nn.functional.interpolate(x, scale_factor=window["factors"])
    if case.op in ("add", "mul"):
        return getattr(ops, case.op + suffix)(*inputs, *y)
    if case.op in ("pool", "MaxPool"):
        return _pool(torch, case, x)
    weights = _quantized(torch, case.w), None if case.bias is None else torch.from_numpy(case.bias)
    if case.op == "matmul":
        return getattr(ops, "linear" + suffix)(x, ops.linear_prepack(*weights), *y)
    x, pads = _padded(torch, x, window)
    geometry = window["strides"], pads, window["dilations"], window["group"]
    conv = f"conv{x.ndim - 2}d"
    return getattr(ops, conv + suffix)(x, getattr(ops, f"{conv}_prepack")(*weights, *geometry), *y)


def run(case, engine):
    import torch

    before = torch.backends.quantized.engine, torch.get_num_threads()
    torch.backends.quantized.engine = engine
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings(action="ignore"):  # Quantized tensors are deprecated.
            is_relu = case.clamp == (0, np.inf)
            y = _apply(torch, case, "_relu" * is_relu)
            if case.clamp and not is_relu:
                y = torch.nn.functional.hardtanh(y, *map(float, case.clamp))
    except RuntimeError as error:
        raise Refused(str(error)) from error
    finally:
        torch.backends.quantized.engine = before[0]
        torch.set_num_threads(before[1])
    return (y.int_repr() if y.is_quantized else y).numpy()
