"""Which layers qopt computes with integers."""

from xdsl.dialects.builtin import ModuleOp

from ...dialects.base import Op
from ...dialects.program import entry
from ...errors import Error
from ...passes.list_float_ops import float_reason
from ...passes.pipelines import LowerToInteger
from .split import Slice
from .stages import run_stages, split_layers


def has_integer_op(piece: Slice) -> bool:
    return any(x.dialect_name() == "qint" for op in piece.ops for x in op.walk())


def is_lowered(piece: Slice) -> bool:
    return has_integer_op(piece) and not any(map(float_reason, piece.ops))


def lowered_ops(module: ModuleOp) -> set[Op]:
    """The ops of the layers that the `integer` target lowers."""
    function = entry(module)
    try:
        stages = run_stages(module, [LowerToInteger()])[0][function]
    except Error:  # That is no reason not to judge a peer.
        return set()
    layers = split_layers(function, stages)
    return {op for layer in layers if is_lowered(layer.stages[-1]) for op in layer.source.ops}
