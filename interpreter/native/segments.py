"""Joining neighbouring ops into segments, each of which runs as one plan."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.locations import blame
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.layers import MatMulOp, MaxPoolOp
from ...dialects.onnx.quantized import DynamicQuantizeLinearOp
from ...dialects.onnx.reductions import ReduceMeanOp
from ...dialects.tensors import dtype_of, shape_of
from ...numerics.arrays import Array, check_size
from ..routine import Runnable, Step, check_shape
from . import elementwise, layers, rescales, windows
from .jit import HOST, Job, Processor
from .plan import Arena, Plan, Sizes, Unsuitable
from .sizes import SizeStep, ops_on_sizes
from .threads import Batch

_LONGEST_CHAIN = 12


class Node(NamedTuple):
    """Ops that one kernel computes. Only the last one's results are kept."""

    ops: list[Op]
    plan: Callable[[Plan], None]

    @property
    def operands(self) -> list[SSAValue]:
        inner = {result for op in self.ops for result in op.results}
        return list(dict.fromkeys(x for op in self.ops for x in op.operands if x not in inner))


class Engine:
    """Turns ops into stages for a `Routine`. Ops that have no kernel stay NumPy's."""

    def __init__(self, threads: int = 1, processor: Processor = HOST, floats: bool = True) -> None:
        self.threads, self.processor, self._floats = threads, processor, floats
        self.arena, self.pool = Arena(), ThreadPoolExecutor(max(threads - 1, 1))

    def __call__(self, ops: Sequence[Op], outputs: Sequence[SSAValue]) -> Iterator[Runnable]:
        uses = Counter([*outputs, *(x for op in ops for x in set(op.operands))])
        found: dict[Op, Node | None] = {}
        on_sizes = ops_on_sizes(ops)
        for op in ops:
            private = [x.owner for x in dict.fromkeys(op.operands) if uses[x] == 1]
            producers = [
                node for owner in private if isinstance(owner, Op) and (node := found.get(owner))
            ]
            found[op] = node = None if op in on_sizes else self._node(op, producers)
            for absorbed in node.ops[:-1] if node else ():
                found.pop(absorbed, None)
        for is_native, group in groupby(found, lambda op: found[op] is not None):
            if not is_native:
                yield from (SizeStep(op) if op in on_sizes else Step(op) for op in group)
                continue
            nodes = [node for op in group if (node := found[op])]
            inside = Counter(x for node in nodes for op in node.ops for x in set(op.operands))
            kept = [x for node in nodes for x in node.ops[-1].results if uses[x] > inside[x]]
            yield Segment(self, nodes, kept)

    def _node(self, op: Op, producers: list[Node]) -> Node | None:
        """`producers` are those of its operands that nothing else reads, or watches."""
        if not op.operands or op.GIVES_CONTAINERS:
            return None
        if isinstance(op, qint.Accumulating):
            return self._product([op])
        if isinstance(op, qint.RescaleOp | qint.RescaleFloatOp) and producers:
            (first, *others) = producers[0].ops
            if (
                isinstance(first, qint.Accumulating)
                and not others
                and (node := self._product([first, op]))
            ):
                return node
        if isinstance(op, MaxPoolOp) and dtype_of(op.x) in layers.BYTES and len(op.results) == 1:
            return Node([op], partial(windows.max_pool, op=op))
        if isinstance(op, qint.AveragePoolOp) and dtype_of(op.x) in layers.BYTES:
            return Node([op], partial(windows.average_pool, op=op))
        if op.dialect_name() == "qint" and elementwise.is_tabular(op):
            return Node([op], partial(elementwise.by_table, op=op))
        if not (self._floats or op.dialect_name() == "qint"):
            return None
        if isinstance(op, MatMulOp) and dtype_of(op.result) == np.float32:
            return Node([op], partial(layers.float_matmul, op=op))
        if elementwise.formula(op):
            chain: list[Op] = []
            for node in producers:
                if (
                    elementwise.formula(node.ops[-1])
                    and dtype_of(node.ops[-1].result) == np.float32
                ):
                    chain += node.ops if len(chain) + len(node.ops) < _LONGEST_CHAIN else ()
            return Node([*chain, op], partial(elementwise.chain, ops=[*chain, op]))
        if (
            isinstance(op, DynamicQuantizeLinearOp)
            and len(op.results) == 3
            and dtype_of(op.x) == np.float32
        ):
            return Node([op], partial(elementwise.dynamic_quantize, op=op))
        return (
            Node([op], partial(elementwise.along_rows, op=op))
            if elementwise.is_along_rows(op)
            else None
        )

    def _product(self, ops: list[Any]) -> Node | None:
        # Weights are packed at the first run, and once, whatever the shapes.
        if len(ops) > 1 and (
            dtype_of(ops[0].result) != np.int32 or rescales.describe(ops[1]) is None
        ):
            return None
        pack = cache(
            lambda: layers.Product(ops[0], ops[1] if len(ops) > 1 else None, self.processor)
        )

        def plan_product(plan: Plan) -> None:
            pack().plan(plan)

        return None if constant_value(ops[0].w) is None else Node(ops, plan_product)


class Segment:
    """Planned anew whenever the shapes of its inputs change."""

    def __init__(self, engine: Engine, nodes: list[Node], results: Sequence[SSAValue]) -> None:
        self._engine, self._nodes, self.results = engine, nodes, results
        self._steps = {op: Step(op) for node in nodes for op in node.ops}
        inner = {result for op in self._steps for result in op.results}
        self.inputs = [
            x for x in dict.fromkeys(x for op in self._steps for x in op.operands) if x not in inner
        ]
        self._planned: tuple[list[Sizes], Plan, list[Callable[[], object]]] | None = None

    def __call__(self, operands: Sequence[Any]) -> list[Array]:
        shapes = [operand.shape for operand in operands]
        if self._planned is None or self._planned[0] != shapes:
            plan = self._plan(dict(zip(self.inputs, shapes, strict=True)))
            self._planned = shapes, plan, self._batched(plan)
        _, plan, actions = self._planned
        plan.given = dict(zip(self.inputs, operands, strict=True))
        try:
            for action in actions:
                action()
        finally:
            plan.given = {}
        return [plan.results[value].copy("K") for value in self.results]

    def _plan(self, shapes: dict[SSAValue, Sizes]) -> Plan:
        for op in self._steps:
            with blame(op):
                shapes |= _result_shapes(op, shapes)
        plan = Plan(self._engine.processor, self._engine.arena, shapes)
        readers = Counter([*self.results, *(x for node in self._nodes for x in node.operands)])
        for node in self._nodes:
            with blame(node.ops[0]):
                self._plan_node(plan, node)
            readers.subtract(node.operands)
            for value in (None, *node.operands, *node.ops[-1].results):
                if not (value and readers[value]):
                    plan.release(value)
        plan.release_all()
        return plan

    def _plan_node(self, plan: Plan, node: Node) -> None:
        if all(0 not in plan.shapes[x] for op in node.ops for x in (*op.operands, *op.results)):
            with suppress(Unsuitable):
                return node.plan(plan)
        held = {x: plan.results[x] for x in node.operands if x in plan.results}
        targets = {result: plan.result(result) for result in node.ops[-1].results}

        def run_in_numpy() -> None:
            values = plan.given | held
            for step in map(self._steps.__getitem__, node.ops):
                operands = [None if x is None else values[x] for x in step.inputs]
                values.update(zip(step.results, step(operands), strict=True))
            for result, target in targets.items():
                np.copyto(target, values[result])

        plan.actions.append(run_in_numpy)

    def _batched(self, plan: Plan) -> list[Callable[[], object]]:
        engine, actions = self._engine, list[Any]()
        for are_jobs, group in groupby(plan.actions, lambda action: isinstance(action, Job)):
            items: list[Any] = list(group)
            actions += (
                [Batch(items, engine.processor, engine.threads, engine.pool)] if are_jobs else items
            )
        return actions


def _result_shapes(op: Op, shapes: dict[SSAValue, Sizes]) -> dict[SSAValue, Sizes]:
    """By the op's own rule, which also refuses operands that do not fit together."""
    given = [None if x is None else shapes[x] for x in op.inputs]
    shape: Any = op.infer_shape(*given)
    if isinstance(op, ReduceMeanOp):
        shape = (*shapes[op.operands[0]][:-1], 1)
    check_size(shape, dtype_of(op.result))
    found: dict[SSAValue, Sizes] = dict.fromkeys(op.results, ())
    found[op.result] = shape
    for result, actual in found.items():
        check_shape(actual, shape_of(result))
    return found
