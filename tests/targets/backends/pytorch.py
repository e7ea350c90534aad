"""PyTorch's quantized engines."""

import warnings

import numpy as np

from .cases import Refused


def _quantized(torch, tensor):
    codes = torch.from_numpy(tensor.values)
    if not tensor.scale.ndim:
        scale = float(tensor.scale)
        return torch._make_per_tensor_quantized_tensor(codes, scale, tensor.zero_point)
    scales = torch.from_numpy(tensor.scale.astype(np.float64))
    zero_points = torch.full(scales.shape, tensor.zero_point)
    return torch._make_per_channel_quantized_tensor(codes, scales, zero_points, 0)


def _apply(torch, case):
    ops, window = torch.ops.quantized, case.window
    y = () if case.y.scale is None else (float(case.y.scale), case.y.zero_point)
    if case.op == "quantize":
        return torch.quantize_per_tensor(torch.from_numpy(case.x.values), *y, torch.quint8)
    inputs = [_quantized(torch, tensor) for tensor in case.inputs]
    if case.op == "pool" or window.get("channels_last"):  # As a convolution leaves them.
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    x = inputs[0]
    if case.op == "dequantize":
        return x.dequantize()
    if case.op in ("add", "mul"):
        return getattr(ops, case.op)(*inputs, *y)
    if case.op == "pool" and not window:
        return torch.nn.functional.adaptive_avg_pool2d(x, 1)
    if case.op == "pool":
        geometry = window["kernel_shape"], window["strides"], window["pads"][:2]
        flags = window.get("ceil_mode", False), window.get("count_include_pad", False)
        return torch.nn.functional.avg_pool2d(x, *geometry, *flags)
    weights = _quantized(torch, case.w), torch.from_numpy(case.bias)
    if case.op == "matmul":
        return ops.linear(x, ops.linear_prepack(*weights), *y)
    geometry = window["strides"], window["pads"][:2], window["dilations"], window["group"]
    return ops.conv2d(x, ops.conv2d_prepack(*weights, *geometry), *y)


def run(case, engine):
    import torch

    before = torch.backends.quantized.engine, torch.get_num_threads()
    torch.backends.quantized.engine = engine
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings(action="ignore"):  # Quantized tensors are deprecated.
            y = _apply(torch, case)
    except RuntimeError as error:
        raise Refused(str(error)) from error
    finally:
        torch.backends.quantized.engine = before[0]
        torch.set_num_threads(before[1])
    return (y.int_repr() if y.is_quantized else y).numpy()
