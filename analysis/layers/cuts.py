"""Where another stack's layers end. This depends on the source alone, not on what qopt lowers."""

from collections.abc import Iterable

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.program import body_ops, output_ports
from ...dialects.tensors import dtype_of
from ...dialects.traits import Product, Quantizes
from ...numerics.arrays import is_float
from .split import Layer, Slicer, dequantized_values
from .stages import values_of


def layer_ends(function: FuncOp) -> list[SSAValue]:
    """The finest cuts, in order.

    A layer that ends in a quantize reaches back to its dequantizes, or to a float product's
    operands, so that a peer may fuse it. Elsewhere each op is a layer.
    """
    ops, returned = body_ops(function), {port.value for port in output_ports(function)}
    varying = set[SSAValue](function.args)
    for op in ops:
        if not varying.isdisjoint(op.operands):
            varying.update(op.results)
    live, inside = set(returned), dequantized_values(function)
    leads_to_quantize = set[SSAValue]()
    for op in reversed(ops):
        if live.isdisjoint(op.results):
            continue
        live.update(op.operands)
        continues = leads_to_quantize.issuperset(op.results) and not op.has_trait(Product)
        for value in (
            op.operands[:1] if op.has_trait(Quantizes) else op.operands if continues else ()
        ):
            if value not in returned and _is_read_only_by(op, value):
                leads_to_quantize.add(value)
    ends = returned | ((live & varying) - inside - leads_to_quantize)
    return [value for op in ops for value in op.results if value in ends]


def _is_read_only_by(op: Op, value: SSAValue) -> bool:
    return is_float(dtype_of(value)) and all(use.operation is op for use in value.uses)


def layers_between(function: FuncOp, cuts: Iterable[SSAValue]) -> list[Layer]:
    """A layer for each cut and each result, which reaches back to the nearest earlier cuts."""
    returned = [port.value for port in output_ports(function)]
    ends, known = {*cuts, *returned}, set[SSAValue](function.args)
    slicer = Slicer(function, {value: value for value in (*known, *ends)})
    layers: list[Layer] = []
    for value in values_of(function):
        if value in ends:
            layers.append(Layer(slicer.slice(value, known), []))
            known.add(value)
    return layers
