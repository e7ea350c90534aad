"""A row of a back end's table: a family of forms on which the target gave the back end's bits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....dialects.onnx.constant import constant_value
from ....dialects.onnx.resize import ResizeOp
from ....dialects.tensors import shape_of
from .forms import Form


@dataclass(frozen=True)
class Condition:
    otherwise: str
    """What a form that fails it has. It completes "conv of int8 codes with ..."."""
    holds: Callable[[Form], bool]


@dataclass(frozen=True)
class Row:
    """Any of the types, with any combination of the options, where all the conditions hold."""

    name: str
    codes: tuple[str, ...]
    weights: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    when: tuple[Condition, ...] = ()

    def has_types(self, form: Form) -> bool:
        is_mix_allowed = len(form.codes) < 2 or "mixed types" in self.options
        has_weights = form.weights is None or form.weights in self.weights
        return (
            form.name == self.name
            and form.codes <= {*self.codes}
            and has_weights
            and is_mix_allowed
        )

    def lacks(self, form: Form) -> list[str]:
        """What a form of the row's types has that the row does not."""
        return sorted(form.options.difference(self.options)) or [
            condition.otherwise for condition in self.when if not condition.holds(form)
        ]


def multipliers_within(low: float, high: float) -> Condition:
    return Condition(
        f"a multiplier outside [{low:.3g}, {high:.3g})",
        lambda form: bool(((form.multipliers >= low) & (form.multipliers < high)).all()),
    )


def _repeats_pixels(form: Form) -> bool:
    op = form.op
    if not isinstance(op, ResizeOp) or op.mode != "nearest":
        return False
    sizes = list(zip(shape_of(op.x), shape_of(op.result), strict=True))
    is_whole = all(old == new or (old and new and new % old == 0) for old, new in sizes[2:])
    factors = constant_value(op.scales) if op.scales else np.ones(1)
    is_whole = is_whole and factors is not None and not (factors % 1).any()
    mode = op.coordinate_transformation_mode, op.nearest_mode
    return is_whole and len(sizes) == 4 and mode == ("asymmetric", "floor")


NEAREST = Condition("anything but a whole number of copies of each pixel", _repeats_pixels)
INT8, UINT8, BYTES = ("int8",), ("uint8",), ("int8", "uint8")
