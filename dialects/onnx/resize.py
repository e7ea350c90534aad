"""Resampling."""

from typing import Any

from xdsl.irdl import operand_def, opt_operand_def

from ...errors import Error
from ...numerics.arrays import Shape, is_float, is_integer
from ...numerics.indices import distinct_axes
from ...numerics.resampling import (
    MODES,
    NEAREST,
    POLICIES,
    TRANSFORMATIONS,
    Resampling,
    scaled_length,
)
from ..base import Op, define
from ..properties import choice_prop, flag_prop, ints_prop
from ..tensors import ANY, FLOATS, INDICES, dtype_of
from .attributes import float32_prop
from .constant import constant_value


@define("onnx.Resize")
class ResizeOp(Op):
    """`x` resampled along `axes`, by `scales` or to `sizes`.

    Interpolated integers are rounded, ties to even, and saturated, as in ONNX's reference.
    """

    x = operand_def(ANY)
    roi = opt_operand_def(FLOATS)
    scales = opt_operand_def(FLOATS)
    sizes = opt_operand_def(INDICES)
    mode = choice_prop(MODES)
    coordinate_transformation_mode = choice_prop(TRANSFORMATIONS)
    nearest_mode = choice_prop(tuple(NEAREST))
    keep_aspect_ratio_policy = choice_prop(POLICIES)
    axes = ints_prop()
    antialias = flag_prop()
    exclude_outside = flag_prop()
    cubic_coeff_a = float32_prop(-0.75)
    extrapolation_value = float32_prop(0.0)

    @property
    def rounds(self) -> bool:
        """Whether it interpolates between integers."""
        return self.mode != "nearest" and is_integer(dtype_of(self.x))

    def check(self) -> None:
        dtype = dtype_of(self.x)
        if self.mode != "nearest" and not (
            is_float(dtype) or (is_integer(dtype) and dtype.itemsize <= 4)
        ):
            raise Error(
                f"{self.mode} interpolation needs floats or integers of up to 32 bits, not {dtype}"
            )
        if self.mode == "nearest" and self.antialias:
            raise Error("antialias needs linear or cubic interpolation")

    def infer_shape(self, *shapes: Any) -> Shape | None:
        """Only for constant scales, which the onnx library rounds otherwise."""
        shape, scales = list(shapes[0]), constant_value(self.scales)
        axes = distinct_axes(self.axes or range(len(shape)), len(shape))
        if scales is None or scales.shape != (len(axes),):
            return None
        for axis, scale in zip(axes, scales.tolist(), strict=True):
            shape[axis] = shape[axis] and scaled_length(shape[axis], scale)
        return tuple(shape)

    @property
    def resampling(self) -> Resampling:
        names = Resampling.__dataclass_fields__
        return Resampling(**{name: getattr(self, name) for name in names})
