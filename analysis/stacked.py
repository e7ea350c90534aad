"""Running a model on every sample of a data set."""

from itertools import chain, islice

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.program import entry
from ..errors import Error
from ..formats.data.datasets import sample_count, samples
from ..interpreter import Interpreter
from ..interpreter.execution import in_order, per_thread
from ..numerics.arrays import Array, check_size, format_shape
from ..progress import progress
from ..text import printable
from .layers.split import Values


def run_data_set(module: ModuleOp, path: str, quiet: bool) -> dict[str, Array]:
    """Each output, with the samples along a new first axis."""
    function, interpreter = entry(module), per_thread(lambda: Interpreter(module))

    def run(sample: tuple[str, Values]) -> tuple[str, dict[str, Array]]:
        label, values = sample
        try:
            return label, interpreter().run([values[argument] for argument in function.args])
        except Error as error:
            raise Error(f"{label}: {error}") from None

    total, stacks = sample_count(path, function) or 0, dict[str, Array]()
    found = samples(path, function)
    # The first runs alone, or every thread would compile the same kernels.
    results = chain(map(run, islice(found, 1)), in_order(run, found))
    for index, (label, outputs) in enumerate(progress(results, "running", "samples", quiet, total)):
        for name, array in outputs.items():
            try:
                if name not in stacks:
                    check_size((total, *array.shape), array.dtype)
                    stacks[name] = np.empty((total, *array.shape), array.dtype)
                if array.shape != (first := stacks[name].shape[1:]):
                    shapes = f"{format_shape(array.shape)} after {format_shape(first)}"
                    raise Error(f"it has shape {shapes}")
            except Error as error:
                raise Error(f"{label}: cannot stack output '{printable(name)}': {error}") from None
            stacks[name][index] = array
    return stacks
