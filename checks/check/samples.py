"""The inputs that a check runs on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike

from xdsl.dialects.func import FuncOp

from ...analysis.inputs import sample_function_inputs
from ...analysis.layers.split import Values
from ...interpreter import Inputs, bind_inputs
from ...progress import progress


def one_sample(function: FuncOp, inputs: Inputs | None) -> Values:
    return bind_inputs(function, sample_function_inputs(function) if inputs is None else inputs)


@dataclass(frozen=True)
class Samples:
    """The one of `inputs`, or those of `data` with progress on stderr, or else a seeded one."""

    function: FuncOp
    inputs: Inputs | None
    data: object
    quiet: bool
    activity: str = "checking"
    seeded: Inputs | None = None
    """In place of the usual seeded sample, for a peer whose format takes no other sizes."""

    def __iter__(self) -> Iterator[Values]:
        if self.data is None:
            yield one_sample(self.function, self.seeded if self.inputs is None else self.inputs)
            return
        from ...formats.data import datasets

        found = (values for _, values in datasets.samples(self.data, self.function))
        total = datasets.sample_count(self.data, self.function)
        yield from progress(found, self.activity, "samples", self.quiet, total)

    @property
    def is_seeded(self) -> bool:
        return self.inputs is None and self.data is None

    def __length_hint__(self) -> int:
        return 1 if self.data is None else NotImplemented

    def repeatable(self) -> Callable[[], Iterable[Values]]:
        """A file is read again each time. An iterable may not give its samples twice."""
        if isinstance(self.data, str | PathLike):
            return replace(self, quiet=True).__iter__
        return partial(map, dict, list(self))
