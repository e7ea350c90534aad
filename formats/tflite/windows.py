"""Pools and resizes, and the geometry that convolutions share with them."""

from collections.abc import Sequence
from typing import Any

from ...errors import Error
from .file import name_of
from .layer import NCHW, Layer, int64s, reads
from .moves import give_shaped


def is_same(options: Any) -> bool:
    if (padding := name_of("Padding", options.padding)) not in ("SAME", "VALID"):
        raise Error(f"{padding} is not supported")
    return padding == "SAME"


def geometry(
    options: Any,
    image: Sequence[int | None],
    kernel: Sequence[int],
    dilations: Sequence[int] = (1, 1),
) -> dict[str, Any]:
    """ONNX's attributes for a window over an image of this height and width."""
    strides = [options.strideH, options.strideW]
    if min(*strides, *kernel, *dilations) < 1:
        raise Error("strides, dilations and window sizes must be positive")
    settings: dict[str, Any] = {"kernel_shape": [*kernel], "strides": strides}
    if max(dilations) > 1:
        settings["dilations"] = [*dilations]
    if not is_same(options):
        return settings
    if None in image:
        return settings | {"auto_pad": "SAME_UPPER"}
    totals = [
        max((k - 1) * dilation - ((size or 0) - 1) % stride, 0)
        for size, k, stride, dilation in zip(image, kernel, strides, dilations, strict=True)
    ]
    return settings | {"pads": [*(x // 2 for x in totals), *(x - x // 2 for x in totals)]}


@reads("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(layer: Layer) -> None:
    options, emit = layer.options("Pool2D"), layer.emit
    window = geometry(options, layer.shape(0, 4)[1:3], [options.filterHeight, options.filterWidth])
    x = layer.real(0, NCHW, layer.output.grid)  # The kernels never rescale.
    if layer.kind == "L2_POOL_2D":
        y = emit("Sqrt", emit("AveragePool", emit("Mul", x, x), **window))
    else:
        y = emit("MaxPool" if layer.kind == "MAX_POOL_2D" else "AveragePool", x, **window)
    layer.give_real(y, NCHW, options.fusedActivationFunction)


@reads("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(layer: Layer) -> None:
    is_linear = layer.kind == "RESIZE_BILINEAR"
    options = layer.options("ResizeBilinear" if is_linear else "ResizeNearestNeighbor")
    if options.alignCorners and options.halfPixelCenters:
        raise Error("align_corners and half_pixel_centers exclude each other")
    is_fixed = layer.known(1) is not None
    size = layer.integers(1, 2) if is_fixed else layer.output.shape[1:3]
    if len(size) != 2 or min(size) < 1:
        raise Error("the new height and width must be positive")
    mode = "half_pixel" if options.halfPixelCenters else "asymmetric"
    mode = "align_corners" if options.alignCorners else mode
    settings = {"coordinate_transformation_mode": mode}
    if is_linear:
        settings["mode"] = "linear"
    else:
        settings["nearest_mode"] = "floor" if mode == "asymmetric" else "round_prefer_ceil"
    batch, _, _, channels = layer.shape(0, 4)
    if batch is None or channels is None:
        sizes, axes = int64s(size), {"axes": [2, 3]}
    else:
        sizes, axes = int64s([batch, channels, *size]), {}
    x = layer.real(0, NCHW, layer.output.grid)  # The kernels never rescale.
    y = layer.quantized(layer.emit("Resize", x, None, None, sizes, **settings, **axes), NCHW)
    if is_fixed:
        return layer.give(y, NCHW)
    wanted = layer.cast(layer.codes(1), sizes.dtype)
    shape = layer.emit("Concat", int64s([0, 0]), wanted, axis=0)
    give_shaped(layer, y, shape, NCHW)
