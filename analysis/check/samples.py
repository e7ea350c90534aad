"""The inputs that a check runs on."""

from collections.abc import Iterator

from xdsl.dialects.func import FuncOp

from ...formats.data import datasets
from ...interpreter import Inputs, bind_inputs
from ..inputs import sample_function_inputs
from ..layers.split import Values


def one_sample(function: FuncOp, inputs: Inputs | None) -> Values:
    return bind_inputs(function, sample_function_inputs(function) if inputs is None else inputs)


def stream(data: object, function: FuncOp, quiet: bool) -> Iterator[Values]:
    """A data set's samples, with progress on stderr."""
    from tqdm import tqdm

    samples = (values for _, values in datasets.samples(data, function))
    total = datasets.sample_count(data, function)
    yield from tqdm(samples, "checking", total, leave=False, unit=" samples", disable=quiet)
