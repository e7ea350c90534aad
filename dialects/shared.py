"""Families of ops that span dialects: their common properties and shape rules."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from ..errors import Error
from ..numerics.arrays import (
    Array,
    Shape,
    along,
    broadcast_shapes,
    broadcasts_to,
    compatible,
    format_shape,
)
from ..numerics.windows import AUTO_PADS, Window, conv_shape
from .base import Op, declared_properties
from .grids import Arrangement, Grid
from .interfaces import ByElement, Pools, Product
from .properties import choice_prop, flag_prop, int_prop, ints_prop
from .tensors import rank_of


class Elementwise(ByElement):
    """The operands broadcast against each other."""

    def infer_shape(self, *shapes: Any) -> Shape | None:
        return broadcast_shapes(*(shape for shape in shapes if shape is not None))


class Windowed(Op):
    """A window slides over the spatial axes of `[batch, channel, ...]`, as in ONNX."""

    kernel_shape = ints_prop()
    strides = ints_prop()
    dilations = ints_prop()
    pads = ints_prop()
    auto_pad = choice_prop(AUTO_PADS)

    TRANSPOSED: ClassVar[bool] = False

    @property
    def window(self) -> Window:
        given = {k: v for k, v in self.settings().items() if k in Window.__dataclass_fields__}
        given.setdefault("transposed", self.TRANSPOSED)
        return Window(**given)

    def geometry(self, kind: type[Op]) -> dict[str, Any]:
        """The window's properties, for an op of another `kind` that slides the same way."""
        shared = declared_properties(Transposable) | declared_properties(Averaging)
        settings = self.settings() | ({"transposed": True} if self.TRANSPOSED else {})
        wanted = (shared.keys() | {"transposed"}) & declared_properties(kind).keys()
        return {name: value for name, value in settings.items() if name in wanted}


class Convolution(Windowed, Product):
    group = int_prop(1)

    FACTORS: ClassVar[tuple[str, str]] = ("x", "w")

    def factor_axes(self, is_first: bool, rank: int) -> tuple[tuple[int, ...], int | None]:
        """Channels are summed within each group, and the image within each window."""
        kept = int(not is_first and self.window.transposed)
        return tuple(axis for axis in range(rank) if axis != kept), kept

    def channel_axis(self) -> int:
        return 1

    def arrangement(self, owner: str) -> Arrangement | None:
        return partial(along, axis=int(owner != "w"), rank=rank_of(self.result))

    def by_output_channel(self, grid: Grid) -> Grid:
        """The weight's grid, given that its parameters follow the result's channels."""
        if not self.window.transposed:
            return grid
        inputs, _, *taps = grid.shape

        def arrange(parameter: Array) -> Array:
            sizes = (self.group, -1, *[1] * len(taps))
            return parameter.reshape(sizes if parameter.size > 1 else ())

        blocks = {0: (inputs or self.group) // self.group} if self.group > 1 else {}
        return replace(grid, arrange=arrange, block_sizes=blocks)

    def conv_shape(self, x: Shape, w: Shape, bias: Shape | None = None) -> Shape:
        shape = conv_shape(x, w, self.group, self.window)
        if self.kernel_shape and not compatible(self.kernel_shape, w[2:]):
            raise Error(
                f"kernel_shape {list(self.kernel_shape)} contradicts weight {format_shape(w)}"
            )
        if bias is not None and not compatible(bias, shape[1:2]):
            raise Error(f"a bias of shape {format_shape(bias)} does not suit {shape[1]} channels")
        return shape


class Transposable(Convolution):
    output_padding = ints_prop()
    output_shape = ints_prop()


class Pooling(Windowed, Pools):
    """Without `kernel_shape`, the window is the whole image."""

    ceil_mode = flag_prop()

    def kernel(self) -> tuple[int, ...]:
        return self.kernel_shape

    def infer_shape(self, *shapes: Any) -> Shape | None:
        x: Shape = shapes[0]
        if not self.kernel_shape:
            if self.window != Window():
                raise Error("attribute 'kernel_shape' is missing")
            return global_pool_shape(x)
        return (*x[:2], *self.window.output_sizes(x[2:], self.kernel_shape))


class Averaging(Pooling):
    count_include_pad = flag_prop()

    def counts_padding(self) -> bool:
        return self.count_include_pad


def global_pool_shape(x: Shape) -> Shape:
    if len(x) < 3 or 0 in x[2:]:
        raise Error(f"shape {format_shape(x)} has no image to pool")
    return (*x[:2], *[1] * (len(x) - 2))


def check_fits(shape: Shape, **parameters: Array | Shape | None) -> None:
    """Refuse a parameter that does not broadcast to the tensor it describes."""
    for name, parameter in parameters.items():
        given = parameter if parameter is None or isinstance(parameter, tuple) else parameter.shape
        if given is not None and not broadcasts_to(given, shape):
            raise Error(
                f"{name} has shape {format_shape(given)}, which does not fit {format_shape(shape)}"
            )


def check_channels(name: str, parameter: Shape | None, channels: int | None, what: str) -> None:
    """Refuse a parameter that has neither one element nor one for each channel."""
    if parameter is None or all(size == 1 for size in parameter):
        return
    if len(parameter) != 1:
        raise Error(f"{name} must be a scalar or a vector, not of shape {format_shape(parameter)}")
    if not compatible(parameter, (channels,)):
        raise Error(f"{name} has length {parameter[0]}, but {what} has length {channels}")
