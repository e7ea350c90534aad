"""Tracing an eager module, and noticing what the trace has missed."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...errors import Error
from .failures import pytorch_errors
from .memory import array_of, storage_id, tensors_in

_jit: Any = torch.jit
_TO_PYTHON = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
}


def _copy(model: Any) -> Any:
    """Running a model may change it. Packed layers are shared, as a copy would repack them."""
    packed = {id(layer): layer for layer in model.modules() if hasattr(layer, "_packed_params")}
    return copy.deepcopy(model, packed)


def trace(model: Any, examples: Sequence[Any], file: str) -> Any:
    with pytorch_errors(f"{file}: PyTorch cannot trace the model"):
        inputs = tuple(example.clone() for example in examples)
        return _jit.trace(_copy(model), inputs, check_trace=False, strict=False)


def _other(example: Any, factor: float) -> Any:
    """The example's values in another order. Floats are also scaled and shifted."""
    other = example.clone()
    if example.is_quantized:
        if example.qscheme() != torch.per_tensor_affine:
            return other
        make = cast(Any, torch)._make_per_tensor_quantized_tensor
        return make(_other(example.int_repr(), factor), example.q_scale(), example.q_zero_point())
    other.copy_(example.flatten().roll(1).reshape(example.shape))
    return other.mul_(factor).add_(0.125) if example.is_floating_point() else other


class _Escapes(TorchFunctionMode):
    """Notices when values that depend on the inputs leave PyTorch, as for Python's `if`."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.found = False
        # The tensors are kept, so that no other gets the same storage.
        self._computed = {storage_id(tensor): tensor for tensor in inputs}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named: dict[str, Any] = kwargs or {}
        result, name = func(*args, **named), getattr(func, "__name__", "")
        if any(storage_id(tensor) in self._computed for tensor in tensors_in([args, named])):
            self.found |= name in _TO_PYTHON
            written = args[0] if name == "__setitem__" else result
            self._computed |= {storage_id(tensor): tensor for tensor in tensors_in(written)}
        return result


def check_trace(model: Any, traced: Any, examples: Sequence[Any], file: str) -> None:
    """The tracer takes what passes through `.data`, NumPy or Python for a constant.

    It also drops a quantized op in place whose result is unused, which only large values may show.
    """
    failure = f"{file}: PyTorch cannot run the model on other values than the example's"
    refusal = Error(
        f"{file}: the trace holds only for the example inputs; the model branches on "
        "a tensor's values, passes them through `.data`, `.item()` or NumPy, or drops "
        "the result of a quantized op in place"
    )
    inputs, copied = [example.clone() for example in examples], _copy(model)
    with pytorch_errors(failure), (escapes := _Escapes(inputs)):
        copied(*inputs)
    if escapes.found:
        raise refusal
    for factor in (0.75, -8.0):
        with pytorch_errors(failure), _jit.optimized_execution(False):
            results = [
                run(*(_other(x, factor) for x in examples)) for run in (_copy(model), traced)
            ]
        for expected, actual in zip(*map(tensors_in, results), strict=False):
            if not np.array_equal(array_of(expected), array_of(actual), equal_nan=True):
                raise refusal
