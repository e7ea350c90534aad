"""Finding, in another compiler's version of a model, the values that stand for the layers' results.

Layers are matched in order. Candidates are computed from the reference's values at the matches so
far, so a tie that flips early does not blur later ones.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects.locations import printable, source_name
from ...dialects.onnx.movement import TransposeOp
from ...dialects.program import Port, body_ops, input_ports, output_ports
from ...dialects.tensors import dtype_of, shape_of
from ...dialects.traits import Product
from ...errors import Error
from ...interpreter import Routine
from ...numerics.arrays import Array, DType, compatible, is_integer
from ...numerics.distance import distance
from ..judging.verdicts import Failed
from ..layers.split import Layer, Slice, Slicer, Values

_BYTES = {np.dtype(np.int8), np.dtype(np.uint8)}


class Matcher:
    """Matches one sample. Values that are equal by chance on one need not be on the next."""

    def __init__(self, source: FuncOp, other: FuncOp, name: str) -> None:
        self._ops, self._arguments = body_ops(other), other.args
        self._matches = dict(_pair_ports(input_ports(other), input_ports(source), name, "input"))
        """For each matched value of `other`, the source's."""
        self._results = _pair_ports(output_ports(other), output_ports(source), name, "output")
        self._slicer, self._done = Slicer(other, self._matches), set[tuple[SSAValue, SSAValue]]()

    def run_whole(self, values: Values) -> list[Array]:
        routine = Routine(self._ops, [value for value, _ in self._results])
        try:
            return routine({value: values[self._matches[value]] for value in self._arguments})
        except Error as error:
            raise Failed(str(error)) from None

    def has_candidates(self, layer: Layer) -> bool:
        return bool(self._returned(layer) or self._candidates(layer))

    def match(self, layer: Layer, values: Values, agrees: Callable[[Array], bool]) -> list[Slice]:
        """The slices that compute the layer's result: one or none, unless it is returned twice."""
        output = layer.source.output
        found = self._returned(layer) or self._closest(layer, values, agrees)
        pieces = list(map(self._slice, found))
        for value in found:
            self._matches.setdefault(value, output)
            self._done.add((value, output))
        return pieces

    def _returned(self, layer: Layer) -> list[SSAValue]:
        """Results correspond by their ports, whatever their values."""
        pairs = dict.fromkeys(pair for pair in self._results if pair not in self._done)
        return [theirs for theirs, ours in pairs if ours is layer.source.output]

    def _slice(self, value: SSAValue) -> Slice:
        return self._slicer.slice(value, set(self._matches.values()))

    def _candidates(self, layer: Layer) -> list[SSAValue]:
        """Values of the result's type, which read no more and take no more products to compute."""
        output, read = layer.source.output, set(layer.source.inputs.values())
        most = sum(op.has_trait(Product) for op in layer.source.ops)
        products = {value: 0 for value, ours in self._matches.items() if ours in read}
        varying, found = set(products), list[SSAValue]()
        for op in self._ops if layer.source.ops else ():
            if not all(value in products for value in op.operands):
                continue
            depth = max((products[v] for v in op.operands), default=0) + op.has_trait(Product)
            for result in op.results if depth <= most else ():
                if result not in self._matches:
                    products[result] = depth
                    if not read or not varying.isdisjoint(op.operands):
                        varying.add(result)
                        found += [result] * _alike(result, output)
        return found

    def _closest(
        self, layer: Layer, values: Values, agrees: Callable[[Array], bool]
    ) -> list[SSAValue]:
        expected, name = values[layer.source.output], layer.main_op and source_name(layer.main_op)
        ranked: list[tuple[bool, float, Slice, Array]] = []
        for piece in map(self._slice, self._candidates(layer)):
            with suppress(Failed):
                if (got := run_as(piece, expected.dtype, values)).shape == expected.shape:
                    gap = np.nan_to_num(distance(got, expected).noise, nan=np.inf)
                    is_named = name and name in map(source_name, piece.ops)
                    ranked.append((not is_named, float(gap), piece, got))
        if not ranked:
            return []
        _, _, piece, got = min(ranked, key=lambda rank: (rank[1], rank[0]))
        if agrees(got):
            return [piece.output]
        # A float that differs may be a step on another way to the same result. Codes rarely are.
        placed = [rank for rank in ranked if _in_same_place(rank[2], layer.source)]
        return [min(placed, key=lambda rank: rank[:2])[2].output] if placed else []


def run_as(piece: Slice, dtype: DType, values: Values) -> Array:
    """Run a slice of the other model. A compiler may hold int8 codes as uint8, 128 higher."""
    given = {ours: _as(values[ours], dtype_of(theirs)) for theirs, ours in piece.inputs.items()}
    try:
        return _as(piece.run(given)[0], dtype)
    except Error as error:
        raise Failed(str(error)) from None


def _as(array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype else np.asarray(array.view(np.uint8) ^ 128).view(dtype)


def _alike(first: SSAValue, second: SSAValue) -> bool:
    dtypes = {dtype_of(first), dtype_of(second)}
    return (len(dtypes) == 1 or dtypes == _BYTES) and compatible(shape_of(first), shape_of(second))


def _in_same_place(theirs: Slice, ours: Slice) -> bool:
    """Whether both make codes of the same values, with as many products and in the same layout."""

    def place(piece: Slice) -> object:
        kinds = Counter(
            type(op) is TransposeOp
            for op in piece.ops
            if op.has_trait(Product) or isinstance(op, TransposeOp)
        )
        return dtype_of(piece.output), set(piece.inputs.values()), kinds

    dtype = dtype_of(ours.output)
    return is_integer(dtype) and dtype.itemsize <= 2 and place(theirs) == place(ours)


def _pair_ports(
    theirs: list[Port], ours: list[Port], name: str, role: str
) -> list[tuple[SSAValue, SSAValue]]:
    """By name if the names are the same, and otherwise by position."""
    if len(theirs) != len(ours):
        raise Error(f"{name}: it has {len(theirs)} {role}s, but the model has {len(ours)}")
    if (by_name := {port.name: port for port in theirs}).keys() == {port.name for port in ours}:
        theirs = [by_name[port.name] for port in ours]
    for their, our in zip(theirs, ours, strict=True):
        if their.dtype != our.dtype or not compatible(their.shape, our.shape):
            raise Error(
                f"{name}: {role} '{printable(our.name)}' is {their.value.type} there, "
                f"but {our.value.type} in the model"
            )
    return [(their.value, our.value) for their, our in zip(theirs, ours, strict=True)]
