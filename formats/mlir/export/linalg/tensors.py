"""`tensor` and `linalg` ops on tensors of fixed shape."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from textwrap import indent

import numpy as np
from numpy.typing import DTypeLike

from .....dialects.tensors import storage_dtype
from .....numerics.arrays import Array, DType, collapse, integer_range, is_integer
from ..tensors import Sizes, Tensor, TensorLike, limits_of
from .scalars import Block, Float, Int, element_type, signed


def tensor_type(shape: Sizes, dtype: DType) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element_type(dtype)}>"


def type_of(value: TensorLike) -> str:
    return tensor_type(value.shape, value.dtype)


def loops(stop: int, start: int = 0) -> list[str]:
    return [f"d{index}" for index in range(start, stop)]


def broadcast(shape: Sizes, index: Sequence[str]) -> list[str]:
    """The index into a tensor of `shape` that is repeated to suit `index`."""
    last = index[len(index) - len(shape) :]
    return ["0" if size == 1 else loop for size, loop in zip(shape, last, strict=True)]


class Function(Block):
    """The body of `main`."""

    def __init__(self) -> None:
        super().__init__(count())

    def define(self, text: str, shape: Iterable[int], dtype: DTypeLike) -> Tensor:
        """Emit an op whose text lacks only the result's type."""
        shape, dtype = tuple(shape), np.dtype(dtype)
        return Tensor(self.emit(f"{text} {tensor_type(shape, dtype)}"), shape, dtype)

    def tensor(self, value: TensorLike) -> Tensor:
        if isinstance(value, Tensor):
            return value
        stored = value.astype(storage_dtype(value.dtype).newbyteorder("<"))
        data = f'"0x{stored.tobytes().hex().upper()}"' if value.size else ""
        return self.define(f"arith.constant dense<{data}> :", value.shape, value.dtype)

    def listed(self, *values: TensorLike) -> str:
        """`%a, %b : type, type`."""
        names = ", ".join(self.tensor(value).name for value in values)
        return f"{names} : {', '.join(map(type_of, values))}"

    def empty(self, shape: Iterable[int], dtype: DTypeLike) -> Tensor:
        return self.define("tensor.empty() :", shape, dtype)

    def full(self, shape: Iterable[int], fill: float, dtype: DTypeLike) -> Tensor:
        return self.named("fill", [], self.empty(shape, dtype), [np.array(fill, dtype)])

    def named(
        self,
        op: str,
        inputs: Sequence[TensorLike],
        out: Tensor,
        scalars: Sequence[Array] = (),
        **attributes: list[int],
    ) -> Tensor:
        names = [self.tensor(value).name for value in inputs] + [*map(self.literal, scalars)]
        types = [*map(type_of, inputs), *(element_type(scalar.dtype) for scalar in scalars)]
        entries = [f"{k} = dense<{v}> : tensor<{len(v)}xi64>" for k, v in attributes.items()]
        head = f"linalg.{op} {{{', '.join(entries)}}}" if entries else f"linalg.{op}"
        text = f"{head} ins({', '.join(names)} : {', '.join(types)}) outs({self.listed(out)}) ->"
        return self.define(text, out.shape, out.dtype)

    def reshape(self, x: TensorLike, shape: Iterable[int]) -> TensorLike:
        shape = tuple(shape)
        if not isinstance(x, Tensor):
            return x.reshape(shape)
        if x.shape == shape:
            return x
        flat, limits = () if math.prod(shape) == 1 else (math.prod(shape),), x.limits
        if x.shape != flat:
            groups = [list(range(x.ndim))] * len(flat)
            text = f"tensor.collapse_shape {x.name} {groups} : {type_of(x)} into"
            x = self.define(text, flat, x.dtype)
        if shape != flat:
            groups = [list(range(len(shape)))] * len(flat)
            text = f"tensor.expand_shape {x.name} {groups} output_shape {list(shape)}"
            x = self.define(f"{text} : {type_of(x)} into", shape, x.dtype)
        return replace(x, limits=limits)

    def transpose(self, x: TensorLike, order: Sequence[int]) -> TensorLike:
        if not isinstance(x, Tensor):
            return x.transpose(order)
        if list(order) == sorted(order):
            return x
        out = self.empty((x.shape[axis] for axis in order), x.dtype)
        text = f"ins({self.listed(x)}) outs({self.listed(out)}) permutation = {list(order)}"
        return replace(x, name=self.emit(f"linalg.transpose {text}"), shape=out.shape)

    def slice(self, x: TensorLike, ranges: Sequence[range]) -> TensorLike:
        """The steps are positive."""
        if not isinstance(x, Tensor):
            return x[tuple(slice(r.start, r.stop, r.step) for r in ranges)]
        if (shape := tuple(map(len, ranges))) == x.shape:
            return x
        region = f"{[r.start for r in ranges]} {list(shape)} {[r.step for r in ranges]}"
        text = f"tensor.extract_slice {x.name}{region} : {type_of(x)} to"
        return replace(self.define(text, shape, x.dtype), limits=x.limits)

    def pad(self, x: TensorLike, widths: Sequence[tuple[int, int]], fill: TensorLike) -> TensorLike:
        """Add a scalar before and after each axis. Negative widths crop."""
        pairs = list(zip(x.shape, widths, strict=True))
        shape = tuple(size + sum(pair) for size, pair in pairs)
        kept = [range(max(-before, 0), size + min(after, 0)) for size, (before, after) in pairs]
        if not all(kept):
            body = Generic(self, shape)
            return body.store(body.load(fill), x.dtype)
        if (x := self.slice(x, kept)).shape == shape:
            return x
        low, high = ([max(pair[side], 0) for pair in widths] for side in (0, 1))
        if isinstance(fill, Tensor):
            scalar = self.emit(f"tensor.extract {fill.name}[] : {type_of(fill)}")
        else:
            scalar = self.literal(fill.astype(x.dtype))
        arguments = ", ".join(f"{self.fresh()}: index" for _ in widths)
        text = (
            f"tensor.pad {self.tensor(x).name} low{low} high{high} {{\n^bb0({arguments}):\n"
            f"  tensor.yield {scalar} : {element_type(x.dtype)}\n}} : {type_of(x)} to"
        )
        return self.define(text, shape, x.dtype)

    def spread(self, x: TensorLike, steps: Sequence[int], fill: int) -> TensorLike:
        """Put the elements `steps` apart. IREE can lose the strides of a `tensor.insert_slice`."""
        pairs = list(zip(x.shape, steps, strict=True))
        if all(1 in pair for pair in pairs):
            return x
        x = self.reshape(x, (n for size, _ in pairs for n in (size, 1)))
        x = self.pad(x, [(0, n) for step in steps for n in (0, step - 1)], np.array(fill))
        x = self.reshape(x, (size * step for size, step in pairs))
        return self.slice(x, [range((size - 1) * step + 1) for size, step in pairs])


class Generic(Block):
    """A `linalg.generic` in the making. Loops `d0`, `d1`, ... run over `shape`, then reduce."""

    def __init__(self, function: Function, shape: Iterable[int], reductions: int = 0) -> None:
        super().__init__(function.numbers)
        self.function, self.shape, self.reductions = function, tuple(shape), reductions
        self._inputs: list[tuple[Tensor, Sequence[str], str]] = []

    def _scalar(self, name: str, source: TensorLike) -> Int | Float:
        if is_integer(source.dtype):
            return Int(self, *limits_of(source), name, 8 * source.dtype.itemsize)
        return Float(self, name, source.dtype)

    def load(self, value: TensorLike, index: Sequence[str] | None = None) -> Int | Float:
        """The element at an affine `index`. By default the value broadcasts to the result."""
        if index is None and not isinstance(value, Tensor):
            value = collapse(value.view(f"u{value.itemsize}")).view(value.dtype)
            if not value.ndim:
                return self._scalar("" if is_integer(value.dtype) else self.literal(value), value)
        if index is None:
            index = loops(len(self.shape))
            index = index if value.shape == self.shape else broadcast(value.shape, index)
        self._inputs.append((self.function.tensor(value), index, name := self.fresh()))
        return self._scalar(name, value)

    def whole(self, value: TensorLike, index: Sequence[str] | None = None) -> Int:
        scalar = self.load(value, index)
        assert isinstance(scalar, Int)
        return scalar

    def real(self, value: TensorLike, dtype: DTypeLike = np.float32) -> Float:
        return self.load(value if isinstance(value, Tensor) else value.astype(dtype)).real(dtype)

    def position(self, axis: int) -> Int:
        index = self.emit(f"linalg.index {axis} : index")
        name = self.emit(f"arith.index_cast {index} : index to i64")
        return Int(self, 0, self.shape[axis] - 1, name, 64)

    def extract(self, source: TensorLike, index: Sequence[Int]) -> Int | Float:
        names = ", ".join(self.emit(f"arith.index_cast {i.at(64)} : i64 to index") for i in index)
        text = f"tensor.extract {self.function.tensor(source).name}[{names}] : {type_of(source)}"
        return self._scalar(self.emit(text), source)

    def store(self, scalar: Int | Float, dtype: DTypeLike) -> Tensor:
        """End with an element of the result. An integer wraps at the width that stores it."""
        if not is_integer(dtype := np.dtype(dtype)):
            return self._close(scalar.real(dtype).name, self._output(dtype), self.fresh())
        assert isinstance(scalar, Int)
        low, high = integer_range(dtype)
        limits = (scalar.low, scalar.high) if low <= scalar.low <= scalar.high <= high else None
        if scalar.low == scalar.high:  # IREE would make it a fill, whose sums it gets wrong.
            text = f"arith.constant dense<{signed(scalar.low, 8 * dtype.itemsize)}> :"
            return replace(self.function.define(text, self.shape, dtype), limits=limits)
        result = self._close(scalar.at(8 * dtype.itemsize), self._output(dtype), self.fresh())
        return replace(result, limits=limits)

    def _output(self, dtype: DType) -> Tensor:
        return self.function.empty(self.shape, dtype)

    def reduce(self, op: str, term: Int | Float, start: Tensor) -> Tensor:
        """End by combining a term with the result so far."""
        name = term.at(8 * start.dtype.itemsize) if isinstance(term, Int) else term.name
        total = self.emit(f"{op} {(so_far := self.fresh())}, {name} : {element_type(start.dtype)}")
        return self._close(total, start, so_far)

    def _close(self, result: str, out: Tensor, out_name: str) -> Tensor:
        kinds = ['"parallel"'] * out.ndim + ['"reduction"'] * self.reductions
        operands = [*self._inputs, (out, loops(out.ndim), out_name)]
        domain = ", ".join(loops(len(kinds)))
        maps = ", ".join(f"affine_map<({domain}) -> ({', '.join(i)})>" for _, i, _ in operands)
        arguments = ", ".join(f"{name}: {element_type(t.dtype)}" for t, _, name in operands)
        inputs = [tensor for tensor, _, _ in self._inputs]
        ins = f"ins({self.function.listed(*inputs)}) " if inputs else ""
        body = "\n".join([*self.lines, f"linalg.yield {result} : {element_type(out.dtype)}"])
        text = (
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{', '.join(kinds)}]}}\n"
            f"    {ins}outs({self.function.listed(out)}) {{\n"
            f"^bb0({arguments}):\n{indent(body, '  ')}\n}} ->"
        )
        return self.function.define(text, out.shape, out.dtype)
