"""Which value each element of PyTorch's memory holds, so that a write reaches every alias.

Tensors are aliases if they have the same storage. Their sizes and strides say which of its
elements they share, whatever chain of views made them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from xdsl.ir import SSAValue

from ...dialects.tensors import dtype_of, shape_of
from ...errors import Error
from ...numerics.arrays import Array
from .aten_builder import AtenBuilder
from .aten_shapes import reshape
from .failures import pytorch_errors


def tensors_in(value: Any) -> Iterator[Any]:
    """In the order of PyTorch's pytrees."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        yield from tensors_in(list(cast(dict[Any, Any], value).values()))
    elif isinstance(value, list | tuple):
        for item in cast(Sequence[Any], value):
            yield from tensors_in(item)


def array_of(tensor: Any) -> Array:
    """The elements of a tensor, or the codes of a quantized one."""
    with pytorch_errors(f"a tensor of {tensor.dtype} cannot be read"):
        return (tensor.int_repr() if tensor.is_quantized else tensor).numpy(force=True)


def storage_id(tensor: Any) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


class _Layout(NamedTuple):
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "_Layout":
        return cls(tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def places(self) -> Array:
        """The index of each element in the storage."""
        indices = np.indices(self.sizes, sparse=True)
        steps = (index * stride for index, stride in zip(indices, self.strides, strict=True))
        return np.ravel(sum(steps, start=self.offset))


def check_write(written: Any, operands: Sequence[Any]) -> None:
    """Refuse a write whose result depends on the order in which PyTorch visits the elements."""
    layout = _Layout.of(written)
    if not written.is_contiguous() and np.bincount(layout.places()).max() > 1:
        raise Error("it writes to a view that holds an element more than once")
    for operand in operands:
        is_other_view = storage_id(operand) == storage_id(written) and _Layout.of(operand) != layout
        if is_other_view and np.isin(_Layout.of(operand).places(), layout.places()).any():
            raise Error("it writes over a part of what it reads; clone the operand first")


@dataclass
class _Storage:
    tensor: Any
    """Held so that no other storage gets its id."""
    was_constant: bool
    writes: list[tuple[_Layout, SSAValue]] = field(default_factory=list[tuple[_Layout, SSAValue]])
    _applied: int = 0
    _origins: Array = field(default_factory=lambda: np.empty((2, 0), np.int64))

    def origins(self, tensor: Any) -> Array:
        """For each element, the last write to it or -1, and its index in the written value."""
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        if (growth := length - self._origins.shape[1]) > 0:
            self._origins = np.pad(self._origins, ((0, 0), (0, growth)), constant_values=-1)
        for number in range(self._applied, len(self.writes)):
            places = self.writes[number][0].places()
            self._origins[0, places], self._origins[1, places] = number, np.arange(places.size)
        self._applied = len(self.writes)
        return self._origins[:, _Layout.of(tensor).places()]


class _Known(NamedTuple):
    tensor: Any
    """Held so that no other tensor gets its `id`."""
    writes: int
    value: SSAValue


class Memory:
    """The storages that depend on an input. A quantized tensor's value is its codes."""

    def __init__(self, builder: AtenBuilder) -> None:
        self._builder = builder
        self._storages: dict[int, _Storage] = {}
        self._known: dict[int, _Known] = {}

    def is_computed(self, tensor: Any) -> bool:
        return storage_id(tensor) in self._storages

    def is_current(self, tensor: Any) -> bool:
        """Whether the tensor has a value that no write has outdated."""
        known = self._known.get(id(tensor))
        return known is not None and known.writes == len(self._storages[storage_id(tensor)].writes)

    def write(self, tensor: Any, value: SSAValue, is_new: bool = False) -> None:
        storage = self._storages.setdefault(storage_id(tensor), _Storage(tensor, not is_new))
        _check_type(storage, tensor)
        storage.writes.append((_Layout.of(tensor), value))
        self.note_view(tensor, value)

    def note_view(self, tensor: Any, value: SSAValue) -> None:
        if storage := self._storages.get(storage_id(tensor)):
            self._known[id(tensor)] = _Known(tensor, len(storage.writes), value)

    def read(self, tensor: Any) -> SSAValue:
        if not self.is_computed(tensor) or not (tensor.numel() or self.is_current(tensor)):
            return self._builder.constant(array_of(tensor).copy())
        if not self.is_current(tensor):
            self.note_view(tensor, self._assemble(tensor))
        return self._known[id(tensor)].value

    def _assemble(self, tensor: Any) -> SSAValue:
        """Pick each element from the value that was last written to its place."""
        b, storage = self._builder, self._storages[storage_id(tensor)]
        _check_type(storage, tensor)
        writes, indices = storage.origins(tensor)
        numbers, part_of = np.unique(writes, return_inverse=True)
        parts = [reshape(b, storage.writes[n][1], [-1]) for n in map(int, numbers) if n >= 0]
        if (unwritten := writes < 0).any():
            if not storage.was_constant:
                raise Error("it reads memory beyond a computed tensor")
            parts.insert(0, b.constant(array_of(tensor).ravel()[unwritten]))
            indices[unwritten] = np.arange(unwritten.sum())
        if len({dtype_of(part) for part in parts}) > 1:
            raise Error("it reads memory that holds elements of several types")
        starts = np.cumsum([0, *(shape_of(part)[0] or 0 for part in parts)])
        indices += starts[part_of]
        joined = b.emit("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        if np.array_equal(indices, np.arange(int(starts[-1]))):
            return reshape(b, joined, list(tensor.shape))
        return b.emit("Gather", joined, indices.reshape(tuple(tensor.shape)))


def _check_type(storage: _Storage, tensor: Any) -> None:
    if tensor.dtype != storage.tensor.dtype or tensor.is_neg():
        raise Error(f"it uses a view that gives another meaning to {storage.tensor.dtype} elements")


class State:
    """The model's own tensors. A module has no state, so no result may depend on a changed one."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._owners: dict[int, tuple[int, str | None]] = {}
        """For the storage of each copy, the original's storage and its name."""
        self._read: set[int] = set()
        self._written: set[int] = set()

    def own_copy(self, value: Any, name: str | None) -> Any:
        """An op in place must not reach the user's tensor. A graph's constant has no name."""
        if isinstance(value, list | tuple):
            return [self.own_copy(item, name) for item in cast(Sequence[Any], value)]
        if isinstance(value, dict):
            return {k: self.own_copy(v, name) for k, v in cast(dict[Any, Any], value).items()}
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._copies:
            copy = value.detach().clone()
            self._copies[id(value)] = value, copy
            self._owners[storage_id(copy)] = storage_id(value), name
        return self._copies[id(value)][1]

    def note(self, read: Sequence[Any], written: Sequence[Any] = ()) -> None:
        for tensors, seen in ((read, self._read), (written, self._written)):
            for original, name in filter(None, (self._owners.get(storage_id(t)) for t in tensors)):
                seen.add(original)
                if original in self._written and name is None:
                    raise Error(
                        "it writes to a tensor that the graph holds as a constant, as a trace "
                        "does with `.data` and with tensors made from Python's numbers"
                    )
                if original in self._written and original in self._read:
                    raise Error(f"the model changes its own state '{name}', and also reads it")
