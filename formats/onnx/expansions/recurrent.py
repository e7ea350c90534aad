"""Recurrent layers: a Scan for each direction, with the input's product before it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....errors import Error
from ...building.value import Value
from .activations import Activation, named_activation
from .builder import Expander, Results, check_rank, check_shape, expansion

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

Step = Callable[[Value, list[Value]], list[Value]]
"""From the input's product at one time and the states, the next states. The first is the output."""


@dataclass(frozen=True)
class _Direction:
    project: Callable[[Value], Value]
    step: Step


class _Layer:
    """What the kinds share: they differ in their gates, and in their states beside the output."""

    def __init__(self, b: Expander, gates: int, activations: list[str], quantized: bool = False):
        self.b, self.quantized = b, quantized
        direction = b.attribute("direction", "forward")
        if direction not in _BACKWARDS:
            raise Error(f"unknown direction '{direction}'")
        self.backwards, self.layout = _BACKWARDS[direction], b.flag("layout")
        self.directions = range(len(self.backwards))
        self.clip = b.attribute("clip", np.inf)
        if not self.clip > 0:
            raise Error(f"'clip' must be positive, not {self.clip}")
        if b.node.opset < 7:  # It says whether the first result is needed.
            b.attribute("output_sequence", 0)
        self.activations = self._activations(activations)

        x, w, r, bias, self.lengths = b.operands(3, len(b.node.operands) + 2)[:5]
        check_rank(3, X=x, W=w, R=r)
        self.dtype = x.dtype
        self.x = (x.transpose(1, 0, 2) if self.layout else x).widened()
        self.size = b.attribute("hidden_size", r.shape[1 if quantized else 2] or 0)
        if self.size < 1:
            raise Error("'hidden_size' must be given, and be positive")
        count, width = len(self.directions), gates * self.size
        for name, weights, depth in (("W", w, x.shape[2]), ("R", r, self.size)):
            check_shape(name, weights, count, *((depth, width) if quantized else (width, depth)))
        check_shape("B", bias, count, 2 * width)
        check_shape("sequence_lens", self.lengths, self.x.shape[1])
        self.w, self.r = (v if quantized else v.transpose(0, 2, 1).widened() for v in (w, r))
        self._bias, self._width = bias and bias.widened(), width

    def _activations(self, defaults: list[str]) -> list[list[Activation]]:
        b, each, count = self.b, len(defaults), len(self.directions)
        names = b.items("activations", str) or defaults * count
        if each == 1 and len(names) == 2:  # RNN's default names two, whatever the direction.
            names = names[:count]
        if len(names) != each * count:
            raise Error(f"it takes {each * count} activations, not {len(names)}")
        sources = {key: iter(b.items(f"activation_{key}", float)) for key in ("alpha", "beta")}
        functions = [named_activation(name, **sources) for name in names]
        return [functions[index * each : (index + 1) * each] for index in self.directions]

    def biases(self, index: int) -> list[Value | None]:
        """Those of the input's product and of the state's."""
        if self._bias is None:
            return [None, None]
        both = self._bias.pick(index)
        return [both.cut(0, 0, self._width), both.cut(0, self._width)]

    def bias(self, index: int) -> Value | None:
        first, second = self.biases(index)
        return first and first.plus(second)

    def gate(self, x: Value, index: int) -> Value:
        return x.cut(-1, index * self.size, (index + 1) * self.size)

    def clipped(self, x: Value) -> Value:
        if self.clip == np.inf:
            return x
        return self.b.op("Clip", x, x.like(-self.clip), x.like(self.clip))

    def run(self, direction: Callable[[int], _Direction], initial: list[Value | None]) -> Results:
        """The output at each time, then each last state."""
        b, x = self.b, self.x
        if self.lengths is not None and self.quantized:
            # The input's range is taken up to the longest sequence's end.
            longest = b.op("ReduceMax", self.lengths.cast(np.int64))
            x = x.where(x.size(0).indices().unsqueeze(1, 2) < longest, 0)
        runs: list[list[Value]] = []
        for index, backwards in enumerate(self.backwards):
            cell, states = direction(index), [self._initial(state, index) for state in initial]
            rows = cell.project(x)
            *last, y = self._scan(cell.step, states, self._reversed(rows) if backwards else rows)
            y = self._reversed(y) if backwards else y
            runs.append([y.unsqueeze(1), *(state.unsqueeze(0) for state in last)])
        outputs, *finals = zip(*runs, strict=True)
        y, states = b.concat(1, *outputs), [b.concat(0, *parts) for parts in finals]
        if self.layout:
            y, states = y.transpose(2, 0, 1, 3), [state.transpose(1, 0, 2) for state in states]
        return [result.cast(self.dtype) for result in (y, *states)]

    def _initial(self, state: Value | None, index: int) -> Value:
        if state is None:
            return self.b.op("Expand", self.x.like(0), self.b.vector(self.x.size(1), self.size))
        check_rank(3, initial_state=state)
        state = state.transpose(1, 0, 2) if self.layout else state
        check_shape("initial state", state, len(self.directions), self.x.shape[1], self.size)
        return state.widened().pick(index)

    def _reversed(self, rows: Value) -> Value:
        """Each sequence from its own end, with its padding left in place."""
        b = self.b
        if self.lengths is None:
            return b.op("Slice", rows, *map(b.vector, (-1, -(2**63), 0, -1)))
        times, lengths = rows.size(0).indices().unsqueeze(1), self.lengths.cast(np.int64)
        order = (lengths - 1 - times).where(times < lengths, times)
        return b.op("GatherElements", rows, order.unsqueeze(2).expand_as(rows), axis=0)

    def _scan(self, step: Step, states: list[Value], rows: Value) -> list[Value]:
        """The last states, then the output at each time."""

        def whole(values: list[Value]) -> list[Value]:
            after = step(values[-1], values[:-1])
            return [*after, after[0]]

        if self.lengths is None:
            return self.b.scan_values(whole, states, [rows])

        def padded(values: list[Value]) -> list[Value]:
            *before, row, left = values
            read = before
            if self.quantized:
                # onnxruntime reads the state back from the output, where an ended sequence is
                # zero. That matters to the range with which the others are quantized.
                read = [before[0].where(left >= 0, 0), *before[1:]]
            after, is_running = step(row, read), left > 0
            kept = [new.where(is_running, old) for new, old in zip(after, before, strict=True)]
            return [*kept, after[0].where(is_running, 0)]

        lengths = self.lengths.cast(np.int64).unsqueeze(1)
        steps_left = lengths - rows.size(0).indices().unsqueeze(1, 2)
        *last, y = self.b.scan_values(padded, states, [rows, steps_left])
        return [*(state.where(lengths > 0, 0) for state in last), y]


@expansion
def rnn(b: Expander) -> Results:
    """A Scan of `h = f(x @ W.T + h @ R.T + bias)`, with the input's product before the loop."""
    layer = _Layer(b, 1, ["Tanh"])

    def direction(index: int) -> _Direction:
        (f,), r = layer.activations[index], layer.r.pick(index)
        return _Direction(
            lambda x: (x @ layer.w.pick(index)).plus(layer.bias(index)),
            lambda row, states: [f(layer.clipped(row + states[0] @ r))],
        )

    return layer.run(direction, b.operands(3, 3)[5:])


@expansion
def gru(b: Expander) -> Results:
    """The same, with an update gate and a reset gate."""
    layer = _Layer(b, 3, ["Sigmoid", "Tanh"])
    resets_last = b.attribute("linear_before_reset", 0)

    def direction(index: int) -> _Direction:
        (f, g), r = layer.activations[index], layer.r.pick(index)
        r_gates, r_hidden = r.cut(1, 0, 2 * layer.size), layer.gate(r, 2)
        x_bias, h_bias = layer.biases(index) if resets_last else (layer.bias(index), None)

        def step(row: Value, states: list[Value]) -> list[Value]:
            (h,) = states
            product = (h @ r).plus(h_bias) if resets_last else h @ r_gates
            update, reset = (
                f(layer.clipped(layer.gate(row, gate) + layer.gate(product, gate)))
                for gate in range(2)
            )
            recalled = reset * layer.gate(product, 2) if resets_last else (reset * h) @ r_hidden
            return [(1 - update) * g(layer.clipped(layer.gate(row, 2) + recalled)) + update * h]

        return _Direction(lambda x: (x @ layer.w.pick(index)).plus(x_bias), step)

    return layer.run(direction, b.operands(3, 3)[5:])


def _lstm(b: Expander, quantized: bool) -> Results:
    layer = _Layer(b, 4, ["Sigmoid", "Tanh", "Tanh"], quantized)
    first_h, first_c, peepholes, *parameters = b.operands(3, 9 if quantized else 5)[5:]
    check_shape("P", peepholes, len(layer.directions), 3 * layer.size)
    is_coupled = b.flag("input_forget")

    def product(weights: Value, index: int, parameters: list[Value]) -> Callable[[Value], Value]:
        matrix, *grid = (operand.pick(index) for operand in (weights, *parameters))
        return lambda x: b.op("DynamicQuantizeMatMul", x, matrix, *grid) if grid else x @ matrix

    def direction(index: int) -> _Direction:
        f, g, squash = layer.activations[index]
        project = product(layer.w, index, parameters[:2])
        recall = product(layer.r, index, parameters[2:])
        peeps = peepholes and peepholes.widened().pick(index)

        def step(row: Value, states: list[Value]) -> list[Value]:
            h, c = states
            sums = row + recall(h)

            def gate(which: int, cell: Value) -> Value:
                peeped = peeps and layer.gate(peeps, which) * cell
                return f(layer.clipped(layer.gate(sums, which).plus(peeped)))

            admit = gate(0, c)
            keep = 1 - admit if is_coupled else gate(2, c)
            c = keep * c + admit * g(layer.clipped(layer.gate(sums, 3)))
            return [gate(1, c) * squash(c), c]

        return _Direction(lambda x: project(x).plus(layer.bias(index)), step)

    return layer.run(direction, [first_h, first_c])


@expansion
def lstm(b: Expander) -> Results:
    """The same, with a cell and its input, output and forget gates. `clip` spares the cell."""
    return _lstm(b, quantized=False)


@expansion
def dynamic_quantize_lstm(b: Expander) -> Results:
    """An LSTM whose products are DynamicQuantizeMatMul.

    The input is quantized once, and the state at each step, over the whole batch: as onnxruntime
    does on one thread. On several, it quantizes each thread's part of the batch by itself.
    Sequences that have ended count as zero in the state's range, as they do there if `Y` is named.
    """
    b.require(8, 9, 10, 11)
    return _lstm(b, quantized=True)
