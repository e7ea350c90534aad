"""Tracing an eager module, and noticing what the trace has missed."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import Error
from .failures import pytorch_errors
from .memory import array_of, tensors_in

_jit: Any = torch.jit


def _copy(model: Any) -> Any:
    """Running a model may change it. Packed layers are shared, as a copy would repack them."""
    packed = {id(layer): layer for layer in model.modules() if hasattr(layer, "_packed_params")}
    return copy.deepcopy(model, packed)


def trace(model: Any, examples: Sequence[Any], file: str) -> Any:
    with pytorch_errors(f"{file}: PyTorch cannot trace the model"):
        inputs = tuple(example.clone() for example in examples)
        return _jit.trace(_copy(model), inputs, check_trace=False, strict=False)


def _other(example: Any) -> Any:
    """Other values within the example's range, or for a constant float one, beside it."""
    other = example.clone()
    if example.is_quantized:
        codes = _other(example.int_repr())
        if example.qscheme() != torch.per_tensor_affine:
            return other
        make: Any = torch._make_per_tensor_quantized_tensor  # pyright: ignore[reportPrivateUsage]
        return make(codes, example.q_scale(), example.q_zero_point())
    other.copy_(example.flatten().roll(1).reshape(example.shape))
    if example.is_floating_point():
        other.mul_(0.75).add_(0.25 if torch.equal(other, example * 0.75) else 0)
    return other


def check_trace(model: Any, traced: Any, examples: Sequence[Any], file: str) -> None:
    """The tracer takes whatever passes through `.data`, NumPy or Python for a constant."""
    with pytorch_errors(f"{file}: PyTorch cannot run the model on other values than the example's"):
        with _jit.optimized_execution(False):
            results = [run(*map(_other, examples)) for run in (_copy(model), traced)]
    for expected, actual in zip(*map(tensors_in, results), strict=False):
        if not np.array_equal(array_of(expected), array_of(actual), equal_nan=True):
            raise Error(
                f"{file}: the trace holds only for the example inputs; the model branches on a "
                "tensor's values, or passes them through `.data`, `.item()` or NumPy"
            )
