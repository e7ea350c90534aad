"""A row of a back end's table: a family of forms on which the target gave the back end's bits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .forms import Form


class Condition(NamedTuple):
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


INT8, UINT8, BYTES = ("int8",), ("uint8",), ("int8", "uint8")
