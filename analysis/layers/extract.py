"""A layer cut out as a module of its own, so that anything can run it and be judged."""

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from ...dialects.containers import is_container
from ...dialects.program import Port, build_function
from ...dialects.tensors import shape_of, tensor_type
from ...numerics.arrays import Array
from .split import LiteRTKernels, Slice, Values
from .unroll import TooLong, needs_unrolling, unrolled


@dataclass(frozen=True)
class Evidence:
    """One layer, and what the judged side made of it."""

    module: ModuleOp
    """From `cut_out`."""
    inputs: dict[str, Array]
    got: Array
    expected: Array
    litert: LiteRTKernels | None = None


def evidence_of(piece: Slice, values: Values, got: Array, expected: Array) -> Evidence | None:
    """`None` for a layer that takes or gives a sequence, or whose loops run too long."""
    if any(map(is_container, (*piece.inputs, piece.output))):
        return None
    try:
        if needs_unrolling(piece):
            piece, values = unrolled(piece, values)
    except TooLong:
        return None
    return Evidence(*cut_out(piece, values), got, expected, piece.litert)


def cut_out(piece: Slice, values: dict[SSAValue, Array]) -> tuple[ModuleOp, dict[str, Array]]:
    """The slice as a static function from `x0`, `x1`, ... to `y`, and its inputs from `values`."""
    inputs = {f"x{index}": values[source] for index, source in enumerate(piece.inputs.values())}
    body = Block(arg_types=[tensor_type(array.shape, array.dtype) for array in inputs.values()])
    copies: dict[SSAValue, SSAValue] = dict(zip(piece.inputs, body.args, strict=True))
    body.add_ops([op.clone(copies) for op in piece.ops])
    if dynamic := [
        r for op in piece.ops for r in op.results if None in shape_of(r) and not is_container(r)
    ]:
        for result, array in zip(dynamic, piece.run(values, dynamic), strict=True):
            static = tensor_type(array.shape, array.dtype)
            copies[result] = Rewriter.replace_value_with_new_type(copies[result], static)
    ports = [Port(name, argument) for name, argument in zip(inputs, body.args, strict=True)]
    return ModuleOp(
        [build_function("main", body, ports, [Port("y", copies[piece.output])])]
    ), inputs
