"""Faults as they are met in the field, each in a model of a few layers.

A compiler's fault replaces one node, which it knows by its result, in any model that holds it.
A runtime's fault lies in how it holds its buffers, or in which models it gets right.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx.parser
from onnx import numpy_helper

from .planting import graphs, remove_unread, unoptimized

_rng = np.random.default_rng(0)


def _codes(*shape):
    return _rng.normal(0, 24, shape).clip(-63, 63).astype(np.int8)


def _floats(*shape, gain=1.0):
    return _rng.normal(0, gain, shape).astype(np.float32)


_CONSTANTS = {
    "step": np.float32(0.0213),
    "zero_point": np.int8(1),
    "fine": np.float32(0.0113),
    "lowest": np.int8(-128),
    "weight_step": np.float32(0.0097),
    "matrix": _codes(16, 16),
    "other_matrix": _codes(16, 16),
    "kernel": _codes(4, 4, 3, 3),
    "other_kernel": _codes(4, 4, 3, 3),
    "square": _floats(16, 16, gain=0.25),
    "small_bias": _floats(16, gain=0.002),
    "table": _floats(300, 16),
    "segments": _floats(2, 16),
    "gains": 1 + _floats(16, gain=0.1),
    "trips": np.int64(5),
    "yes": np.True_,
}


def _parsed(text):
    """The model, with those of the constants that it reads."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in _CONSTANTS.items()
    )
    for node in (node for graph in graphs(model.graph) for node in graph.node):
        node.name = node.output[0]
    remove_unread(model.graph)
    return model


def _pair(x, y, grid="step, zero_point"):
    return f"{y}_codes = QuantizeLinear({x}, {grid}) {y} = DequantizeLinear({y}_codes, {grid})"


def _product(op, x, weights, y, *grid):
    return f"""{y}_weights = DequantizeLinear({weights}, weight_step)
        {y}_sums = {op}({x}, {y}_weights) {_pair(f"{y}_sums", y, *grid)}"""


def _dense(x, y, weights="matrix"):
    return _product("MatMul", x, weights, y)


def _around(nodes, inputs=""):
    """Nodes from `a` to `b`, between two dense layers."""
    return _parsed(f"""(float[N,16] x {inputs}) => (float[N,16] y) {{
        {_pair("x", "q")} {_dense("q", "a")} {nodes}
        {_pair("b", "c")} {_dense("c", "y", "other_matrix")} }}""")


def _alone(node, inputs="float[4,16] x", output="float[4,16] y"):
    return _parsed(f"({inputs}) => ({output}) {{ {node} }}")


_CONV = "Conv<pads = [1, 1, 1, 1]>"
_POOL = "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = {}>(b)"
MODELS = {
    "dense": _around("b = LeakyRelu<alpha = 0.1>(a)"),
    "heads": _parsed(f"""(float[N,16] x) => (float[N,16] y, float[N,16] z) {{
        {_pair("x", "q")} {_dense("q", "a")} {_dense("a", "y", "other_matrix")}
        {_dense("a", "z")} }}"""),
    "image": _parsed(f"""(float[1,4,4,4] x) => (float[1,4,4,4] y) {{
        {_pair("x", "q")} {_product(_CONV, "q", "kernel", "a", "fine, lowest")}
        {_product(_CONV, "a", "other_kernel", "b")}
        pooled = {_POOL.format(0)} {_pair("pooled", "y")} }}"""),
    "two inputs": _around("b = Sub(a, other)", ", float[N,16] other"),
    "float": _around("b = Gemm<transB = 1>(a, square, small_bias) "),
    "float head": _parsed(f"""(float[N,16] x) => (float[N,16] y) {{
        {_pair("x", "q")} {_dense("q", "a")} y = Gemm(a, square, small_bias) }}"""),
    "masked": _around(
        """kept = Cast<to = 9>(attention_mask) far = Constant<value_float = -1e4>()
        scores = Where(kept, a, far) b = Softmax(scores)""",
        ", int64[N,16] attention_mask",
    ),
    "shortcut": _around("active = Relu(a) b = Add(active, a)"),
    "classes": _parsed(f"""(float[N,16] x) => (int64[N,1] y) {{
        {_pair("x", "q")} {_dense("q", "a")} y = ArgMax<axis = 1>(a) }}"""),
    "words": _parsed(f"""(int64[N] ids) => (float[N,16] y) {{
        found = Gather(table, ids) {_pair("found", "q")} {_dense("q", "y")} }}"""),
    "relu6": _parsed("""(float[N,16] x) => (float[N,16] y) {
        sums = MatMul(x, square) low = Constant<value_float = 0.0>()
        high = Constant<value_float = 6.0>() y = Clip(sums, low, high) }"""),
    "softmax": _alone("sums = MatMul(x, square) y = Softmax(sums)"),
    "unquantized": _alone("twice = Add(x, x) y = Neg(twice)"),
    "round": _parsed(f"""(float[N,16] x) => (float[N,16] y) {{
        half = Constant<value_float = 0.5>() {_pair("x", "q", "half, zero_point")}
        y = Round(q) }}"""),
    "any size": _alone(
        f"{_pair('x', 'q')} {_product(_CONV, 'q', 'kernel', 'y')}",
        "float[1,4,H,W] x",
        "float[1,4,H,W] y",
    ),
    "segments": _alone(
        f"""word = Gather(table, input_ids) segment = Gather(segments, token_type_ids)
        sum = Add(word, segment) {_pair("sum", "q")} {_dense("q", "y")}""",
        "int64[1,T] input_ids, int64[1,T] token_type_ids",
        "float[1,T,16] y",
    ),
    "table": _alone(f"{_pair('x', 'q')} bent = Tanh(q) {_pair('bent', 'y', 'fine, zero_point')}"),
    "norm": _alone("normal = LayerNormalization(x, gains) y = MatMul(normal, square)"),
    "quotient": _alone(
        "three = Constant<value = int32 {3}>() y = Div(x, three)", "int32[4,16] x", "int32[4,16] y"
    ),
    "loop": _parsed(f"""(float[4,16] x) => (float[4,16] y) {{ {_pair("x", "q")}
        y = Loop(trips, yes, q) <body = cell (int64 i, bool go, float[4,16] state)
            => (bool go_on, float[4,16] next) {{
          go_on = Identity(go) {_pair("state", "s")} {_dense("s", "a")}
          sum = Add(a, q) next = Tanh(sum) }}> }}"""),
}


def replacing(result, text, keeps_right=False):
    """A compiler that has the nodes in `text` for the one that gives `result`.

    They call their result `wrong`, and may read that node's as `right`.
    """
    lines = onnx.parser.parse_graph(f"fault () => () {{ {text} }}").node

    def rewrite(given):
        model = onnx.ModelProto()
        model.CopyFrom(given)
        for graph in list(graphs(model.graph)):
            for index, node in enumerate(list(graph.node)):
                if result in node.output:
                    node.output[0] = "right"
                    for offset, line in enumerate(lines, index + 1):
                        graph.node.insert(offset, line)
                    graph.node[index + len(lines)].output[0] = result
        if not keeps_right:
            remove_unread(model.graph)
        return model

    return rewrite


def _number(name, value):
    kind = {int: "int", float: "float", list: "ints"}[type(value)]
    return f"{name} = Constant<value_{kind} = {value}>()"


def _off_where(condition, factor=0.0):
    """Nodes that scale the elements where the nodes in `condition` make `hit` true."""
    return f"""{condition} {_number("factor", factor)} scaled = Mul(right, factor)
        wrong = Where(hit, scaled, right)"""


_BATCH = f"""sizes = Shape(right) {_number("first", 0)} {_number("one", 1)} {_number("two", 2)}
    batch = Gather(sizes, first)"""
_LAST_ROW = f"""{_BATCH} places = Range(first, batch, one) last = Sub(batch, one)
    is_last = Equal(places, last) is_later = Greater(places, first) both = And(is_last, is_later)
    {_number("axes", [1])} hit = Unsqueeze(both, axes)"""


class Compiler(NamedTuple):
    model: str
    rewrite: Callable
    inputs: dict | None = None
    """The user's sample, if only such values are the fault's cause."""


def _fault(model, result, text, inputs=None):
    return Compiler(model, replacing(result, text), inputs)


def _with(value):
    x = _floats(4, 16)
    x[1, 2] = value
    return {"x": x}


COMPILERS = {
    "only the second output": _fault(
        "heads", "z_sums", f"{_number('gain', 1.05)} wrong = Mul(right, gain)"
    ),
    "only the last of a batch": _fault("dense", "a_sums", _off_where(_LAST_ROW)),
    "only a batch of one": _fault(
        "dense", "a_sums", _off_where(f"{_BATCH} hit = Equal(batch, one)", 0.5)
    ),
    "only a batch above two": _fault(
        "dense", "a_sums", _off_where(f"{_BATCH} hit = Greater(batch, two)", 0.5)
    ),
    "only one channel": _fault(
        "image", "b_sums", _off_where("hit = Constant<value = bool[4,1,1] {0,0,1,0}>()", 1.1)
    ),
    "only the last column": _fault(
        "image", "a_sums", _off_where("hit = Constant<value = bool[4] {0,0,0,1}>()", 0.9)
    ),
    "only negative values": _fault("dense", "b", "wrong = LeakyRelu<alpha = 0.125>(a)"),
    "a clip without its top": _fault("relu6", "y", "wrong = Relu(sums)"),
    "a softmax that overflows": _fault(
        "softmax",
        "y",
        f"""powers = Exp(sums) {_number("axes", [1])} total = ReduceSum(powers, axes)
        wrong = Div(powers, total)""",
    ),
    "NaN becomes zero": _fault(
        "unquantized",
        "twice",
        f"""hit = IsNaN(right)
        {_number("nothing", 0.0)} wrong = Where(hit, nothing, right)""",
        _with(np.nan),
    ),
    "infinity becomes finite": _fault(
        "unquantized", "twice", f"{_number('most', 3.4e38)} wrong = Min(right, most)", _with(np.inf)
    ),
    "operands swapped": _fault("two inputs", "b", "wrong = Sub(other, a)"),
    "a square weight not transposed": _fault("float", "b", "wrong = Gemm(a, square, small_bias)"),
    "a small bias dropped": _fault("float head", "y", "wrong = Gemm(a, square)"),
    "a mask ignored": _fault("masked", "scores", "wrong = Identity(a)"),
    "the last of equal classes": _fault(
        "classes", "y", "wrong = ArgMax<axis = 1, select_last_index = 1>(a)"
    ),
    "halves rounded up": _fault("round", "y", "raised = Add(q, half) wrong = Floor(raised)"),
    "a small zero point lost": _fault("dense", "a", "wrong = DequantizeLinear(a_codes, step)"),
    "the lowest code unused": _fault(
        "dense", "q_codes", "least = Constant<value = int8 {-127}>() wrong = Max(right, least)"
    ),
    "padding with the code zero": _fault(
        "image",
        "b_sums",
        f"""{_number("widths", [0, 0, 1, 1, 0, 0, 1, 1])} padded = Pad(a_codes, widths)
        reals = DequantizeLinear(padded, fine, lowest) wrong = Conv(reals, b_weights)""",
    ),
    "padding counted in a mean": _fault("image", "pooled", f"wrong = {_POOL.format(1)}"),
    "an operand overwritten in place": _fault("shortcut", "b", "wrong = Add(active, active)"),
    "indices held in a byte": _fault(
        "words", "found", f"{_number('size', 256)} low = Mod(ids, size) wrong = Gather(table, low)"
    ),
    "a loop's state not carried": _fault(
        "loop", "s_codes", "wrong = QuantizeLinear(q, step, zero_point)"
    ),
    "only whole tiles of eight rows": _fault(
        "dense",
        "a_sums",
        _off_where(f"{_BATCH} {_number('tile', 8)} hit = GreaterOrEqual(batch, tile)", 0.5),
    ),
    "height and width confused": _fault(
        "any size",
        "y_sums",
        f"""sizes = Shape(q) {_number("order", [0, 1, 3, 2])} turned = Gather(sizes, order)
        image = Reshape(q, turned) sums = {_CONV}(image, y_weights) wrong = Reshape(sums, sizes)""",
    ),
    "an input of indices ignored": _fault(
        "segments",
        "segment",
        "none = Sub(token_type_ids, token_type_ids) wrong = Gather(segments, none)",
    ),
    "one entry of a table": _fault(
        "table",
        "bent",
        _off_where("code = Constant<value = int8 {77}>() hit = Equal(q_codes, code)"),
    ),
    "an epsilon of zero": _fault(
        "norm", "normal", "wrong = LayerNormalization<epsilon = 0.0>(x, gains)"
    ),
    "a quotient rounded down": _fault(
        "quotient", "y", "rest = Mod(x, three) even = Sub(x, rest) wrong = Div(even, three)"
    ),
    "a dead right copy": Compiler(
        "dense",
        replacing(
            "a_codes",
            f"""{_number("gain", 1.1)} scaled = Mul(a_sums, gain)
            wrong = QuantizeLinear(scaled, step, zero_point)""",
            keeps_right=True,
        ),
    ),
}
_GAIN = replacing("a_sums", f"{_number('gain', 1.1)} wrong = Mul(right, gain)")


def _after(change):
    """A runtime whose outputs pass through `change`, with the earlier runs' of that model."""

    def prepare(model):
        run, earlier = unoptimized(model), []

        def run_and_change(inputs):
            earlier.append(run(inputs))
            return change(dict(earlier[-1]), earlier[:-1])

        return run_and_change

    return prepare


def _of_same_shapes(outputs, earlier):
    return [old for old in earlier if all(old[k].shape == v.shape for k, v in outputs.items())]


def _stale(outputs, earlier):
    """The buffers are read before the run has ended, unless new sizes called for new ones."""
    return [outputs, *_of_same_shapes(outputs, earlier[-1:])][-1]


def _leaking(outputs, earlier):
    """The first row's accumulator is not cleared."""
    if earlier and "y" in outputs:
        outputs["y"] = outputs["y"].copy()
        outputs["y"][:1] += earlier[-1]["y"][:1].sum(0) / 8
    return outputs


def _first_size(outputs, earlier):
    """Only as many rows are written as the first run had."""
    for name, value in outputs.items():
        if earlier and value.ndim:
            outputs[name] = value.copy()
            outputs[name][len(earlier[0][name]) :] = 0
    return outputs


def _renamed(**sources):
    def change(outputs, earlier):
        if not sources.keys() <= outputs.keys():
            return outputs
        return outputs | {name: outputs[source] for name, source in sources.items()}

    return _after(change)


def _channels_last(outputs, earlier):
    return {k: np.moveaxis(v, 1, -1) if k == "y" else v for k, v in outputs.items()}


def _swapping_inputs(model):
    run = unoptimized(model)
    return lambda inputs: run(dict(zip(inputs, reversed(inputs.values()), strict=True)))


def _wrong_if(condition, rewrite=_GAIN):
    return lambda model: unoptimized(rewrite(model) if condition(model.graph) else model)


def _is_whole(graph):
    return any("y" in node.output for node in graph.node)


RUNTIMES = {
    "stale buffers": ("dense", _after(_stale)),
    "state that leaks": ("dense", _after(_leaking)),
    "buffers of the first size": ("dense", _after(_first_size)),
    "outputs that share a buffer": ("heads", _renamed(y="z", z="z")),
    "outputs swapped": ("heads", _renamed(y="z", z="y")),
    "inputs swapped": ("two inputs", _swapping_inputs),
    "an output with its channels last": ("image", _after(_channels_last)),
    "right only when watched": ("dense", _wrong_if(lambda graph: len(graph.output) == 1)),
    "wrong only unwatched, in a batch of one": (
        "dense",
        _wrong_if(lambda graph: len(graph.output) == 1, COMPILERS["only a batch of one"].rewrite),
    ),
    "right only in part of the model": ("dense", _wrong_if(_is_whole)),
}
"""The name of a model, and the runtime."""
