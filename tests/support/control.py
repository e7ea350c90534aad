"""Small models with control flow. Their inputs are `x` and perhaps a condition or a count."""

import itertools

import numpy as np
import onnx.parser


def model_from(text, functions=""):
    header = '<ir_version: 10, opset_import: ["": 18, "own": 1]> g '
    return onnx.parser.parse_model(header + text + functions)


def layer(x, y):
    """A quantized product. Its weights are dequantized outside the body."""
    return f"""{y}a = QuantizeLinear({x}, s, z) {y}b = DequantizeLinear({y}a, s, z)
        [{y}_product] {y}c = MatMul({y}b, w) {y}d = QuantizeLinear({y}c, s, z)
        {y} = DequantizeLinear({y}d, s, z)"""


CONSTANTS = """<float s = {0.05}, uint8 z = {128}, float t = {0.0173}, bool yes = {1},
    int8[4,4] k = {9,-40,7,22, -31,5,18,-3, 12,27,-36,8, -6,14,21,-45}, int64 zero = {0},
    int64 last = {-1}, int64 two = {2}>"""
_GRAPHS = {
    "if": f"""(float[3,4] x, bool c) => (y) {CONSTANTS} {{ w = DequantizeLinear(k, t)
        y = If(c) <then_branch = a () => (p) {{ {layer("x", "p")} }},
                   else_branch = b () => (q) {{ m = Neg(x) {layer("m", "q")} }}> }}""",
    "loop": f"""(float[3,4] x, int64 n) => (y) {CONSTANTS} {{ w = DequantizeLinear(k, t)
        v, rows = Loop(n, yes, x) <body = a (int64 i, bool c, float[3,4] u) => (d, p, r) {{
          d = Less(i, two) {layer("u", "p")} r = Add(p, x) }}>
        total = ReduceSum<keepdims = 0>(rows) y = Add(v, total) }}""",
    "scan": f"""(float[4,3,4] x) => (y) {CONSTANTS} {{ w = DequantizeLinear(k, t)
        h = Gather<axis = 1>(x, zero)
        v, rows = Scan<num_scan_inputs = 1, scan_input_axes = [-2], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = a (float[4,4] u, float[4,4] e) => (p, r) {{
          m = Add(u, e) {layer("m", "p")} r = Neg(p) }}>(h, x)
        y = Mul(rows, x) }}""",
    "nested": f"""(float[3,4] x, int64 n) => (y) {CONSTANTS} {{ w = DequantizeLinear(k, t)
        y = Loop(n, yes, x) <body = a (int64 i, bool c, float[3,4] u) => (d, v) {{
          d = Identity(c) first = Equal(i, zero)
          v = If(first) <then_branch = b () => (p) {{ {layer("u", "p")} }},
                         else_branch = e () => (q) {{ q = Add(u, x) }}> }}> }}""",
    "growing": f"""(float[3,4] x, int64 n) => (y) {CONSTANTS} {{
        y = Loop(n, yes, x) <body = a (int64 i, bool c, float[N,4] u) => (d, v) {{
          d = Identity(c) v = Concat<axis = 0>(u, x) }}> }}""",
    "sequence": f"""(float[3,4] x, int64 n) => (y) {CONSTANTS} {{ w = DequantizeLinear(k, t)
        parts = SplitToSequence<keepdims = 0>(x) e = SequenceEmpty() a = SequenceAt(parts, last)
        one = SequenceInsert(e, a) count = SequenceLength(parts)
        all = Loop(count, yes, one) <body = b (int64 i, bool c, seq(float) u) => (d, v) {{
          d = Identity(c) row = SequenceAt(parts, i) {layer("row", "p")}
          v = SequenceInsert(u, p, zero) }}>
        fewer = SequenceErase(all, two) y = ConcatFromSequence<axis = 1, new_axis = 1>(fewer) }}""",
    "uneven split": f"""(float[3,5] x) => (y) {CONSTANTS} {{
        parts = SplitToSequence<axis = -1>(x, two) a = SequenceAt(parts, last) b = Exp(x)
        both = SequenceConstruct(a, b) y = ConcatFromSequence<axis = 1>(both) }}""",
    "optional": f"""(float[3,4] x, bool c) => (y) {CONSTANTS} {{
        o = If(c) <then_branch = a () => (p) {{ m = Exp(x) p = Optional(m) }},
                   else_branch = b () => (q) {{ q = Optional<type = float[3,4]>() }}>
        has = OptionalHasElement(o)
        y = If(has) <then_branch = e () => (u) {{ u = OptionalGetElement(o) }},
                     else_branch = f () => (v) {{ v = Neg(x) }}> }}""",
}
MODELS = {name: model_from(text) for name, text in _GRAPHS.items()}
MODELS["functions"] = model_from(
    "(float[3,4] p, bool c) => (y) { y = own.Pick<slope = 0.5>(c, p) }",
    """<domain: "own", opset_import: ["": 18, "own": 1]> Pick <slope> (c, x) => (y) {
        y = If(c) <then_branch = a () => (p) { p = LeakyRelu<alpha: float = @slope>(x) },
                   else_branch = b () => (q) { q = own.Twice(x) }> }
    <domain: "own", opset_import: ["": 18]> Twice (x) => (y) { y = Add(x, x) }""",
)


def samples(model):
    """Both conditions, and a count of none, one and more than the loop takes."""
    random, choices = np.random.default_rng(0), []
    for port in model.graph.input:
        shape = [dim.dim_value for dim in port.type.tensor_type.shape.dim]
        scalars = {"c": [True, False], "n": [0, 1, 5]}.get(port.name)
        choices.append(scalars or [random.normal(0, 2, shape).astype(np.float32)])
    for values in itertools.product(*choices):
        yield {port.name: np.array(x) for port, x in zip(model.graph.input, values, strict=True)}
