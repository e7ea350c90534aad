"""A layer cut out as a module of its own, so that anything can run it and be judged."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from ...dialects.containers import is_container
from ...dialects.program import Port, build_function
from ...dialects.tensors import shape_of, tensor_type
from ...numerics.arrays import Array
from .split import Slice, Values


def cut_out(piece: Slice, values: dict[SSAValue, Array]) -> tuple[ModuleOp, dict[str, Array]]:
    """The slice as a static function from `x0`, `x1`, ... to `y`, and its inputs from `values`."""
    results = (r for op in piece.ops for r in op.results)
    dynamic = [r for r in results if None in shape_of(r) and not is_container(r)]
    arrays = piece.run(values, dynamic) if dynamic else []
    return with_shapes(piece, values, dict(zip(dynamic, arrays, strict=True)))


def with_shapes(piece: Slice, values: Values, resized: Values) -> tuple[ModuleOp, dict[str, Array]]:
    inputs = {f"x{index}": values[source] for index, source in enumerate(piece.inputs.values())}
    body = Block(arg_types=[tensor_type(array.shape, array.dtype) for array in inputs.values()])
    copies: dict[SSAValue, SSAValue] = dict(zip(piece.inputs, body.args, strict=True))
    body.add_ops([op.clone(copies) for op in piece.ops])
    for result, array in resized.items():
        static = tensor_type(array.shape, array.dtype)
        copies[result] = Rewriter.replace_value_with_new_type(copies[result], static)
    ports = [Port(name, argument) for name, argument in zip(inputs, body.args, strict=True)]
    return ModuleOp(
        [build_function("main", body, ports, [Port("y", copies[piece.output])])]
    ), inputs
