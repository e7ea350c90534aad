"""Another stack's loops and recurrent layers are judged step by step, on its own values."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

pytest.importorskip("onnxruntime")

import qopt
from qopt.analysis.judging.allowances import USUAL
from qopt.analysis.judging.evidence import evidence_of
from qopt.analysis.layers.cuts import layers_between
from qopt.dialects.program import entry
from support.control import MODELS, model_from, samples
from support.planting import all_nodes, graphs
from support.stacks import blamed, check_compiler, passes


@pytest.fixture(autouse=True)
def _without_causes(skip_causes):
    skip_causes()


def edited(edit):
    def rewrite(model):
        (copy := onnx.ModelProto()).CopyFrom(model)
        edit(copy)
        return copy

    return rewrite


def changed(name, change):
    def edit(model):
        for tensor in (x for graph in graphs(model.graph) for x in graph.initializer):
            if tensor.name == name:
                array = numpy_helper.to_array(tensor)
                tensor.CopyFrom(numpy_helper.from_array(change(array).astype(array.dtype), name))

    return edited(edit)


def with_arrays(model, **arrays):
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


def chaotic_loop(rows=4):
    """A flipped tie spreads over the whole state within its 20 trips, or fewer if `x` says so."""
    model = model_from(f"""(float[{rows},16] x) => (float[{rows},16] y)
        <float s = {{0.008}}, float t = {{0.0093}}, float r = {{0.02}}, int8 z = {{0}},
         int64 n = {{20}}, bool yes = {{1}}, float most = {{1000}}> {{
        [loop] y = Loop(n, yes, x) <body = b (int64 i, bool c, float[{rows},16] u)
            => (bool d, float[{rows},16] v) {{
          uq = QuantizeLinear(u, s, z) uf = DequantizeLinear(uq, s, z) w = DequantizeLinear(k, t)
          [product] p = MatMul(uf, w) pq = QuantizeLinear(p, r, z) pf = DequantizeLinear(pq, r, z)
          sum = Add(pf, x) v = Tanh(sum) total = ReduceL1<keepdims = 0>(v) d = Less(total, most) }}>
        }}""")
    return with_arrays(model, k=np.random.default_rng(1).integers(-63, 64, (16, 16), np.int8))


X = {"x": np.random.default_rng(0).normal(0, 0.5, (4, 16)).astype(np.float32)}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "source", ["watched", *(pytest.param(x, marks=SLOW) for x in ("prefixes", "file", "scrambled"))]
)
def test_a_scale_one_percent_off_is_blamed_on_its_layer_once(source):
    model = chaotic_loop()
    assert passes(check_compiler(model, changed("t", lambda t: t), source, X))
    report = check_compiler(model, changed("t", lambda t: t * 1.01), source, X)
    assert [x["name"] for x in report.to_json()["layers"] if x["verdict"] == "wrong"] == ["product"]


@SLOW
def test_rows_of_a_dynamic_size_and_a_count_that_depends_on_the_data():
    model = changed("most", lambda _: np.array(30))(chaotic_loop("N"))
    assert passes(check_compiler(model, changed("t", lambda t: t), "watched", X))
    assert (
        blamed(check_compiler(model, changed("t", lambda t: t * 1.01), "watched", X)) == "product"
    )


@SLOW
@pytest.mark.parametrize("more", [-1, 1])
def test_a_wrong_count_of_trips_is_the_loops_fault(more):
    report = check_compiler(chaotic_loop(), changed("n", lambda n: n + more), "watched", X)
    assert blamed(report) == "loop"
    assert ("more" if more > 0 else "less") + " often" in report.first_wrong.outcome.detail


def test_no_cause_is_sought_in_a_long_unrolled_loop():
    module = qopt.load(chaotic_loop())
    (layer,) = layers_between(function := entry(module), ())
    values, got = layer.source.trace({function.args[0]: X["x"]}), X["x"]
    assert evidence_of(layer.source, values, got, got, USUAL).is_long


def test_two_equal_branches_are_logged_apart():
    branch = "b () => (float[4] p) { p = Exp(x) }"
    model = model_from(f"""(float[4] x, bool c) => (float[4] y) {{
        y = If(c) <then_branch = {branch}, else_branch = {branch}> }}""")
    report = check_compiler(model, lambda model: model, "watched")
    assert passes(report)
    assert [layer["name"] for layer in report.to_json()["layers"]].count("p") == 2


def test_rows_that_are_stacked_backwards_are_the_scans_fault():
    def forwards(model):
        for attribute in (x for node in all_nodes(model) for x in node.attribute):
            if attribute.name == "scan_output_directions":
                attribute.ints[0] = 0

    report = check_compiler(MODELS["scan"], edited(forwards), "watched")
    assert report.first_wrong.kind == "onnx.Scan"


@SLOW
@pytest.mark.parametrize("source", ["watched", "prefixes", "file"])
@pytest.mark.parametrize("name", ["if", "loop", "scan", "nested", "sequence"])
def test_a_fault_is_placed_in_any_kind_of_body(name, source):
    model, inputs = MODELS[name], list(samples(MODELS[name]))[0 if name == "if" else -1]
    assert passes(check_compiler(model, changed("t", lambda t: t), source, inputs))
    report = check_compiler(model, changed("t", lambda t: t * 1.1), source, inputs)
    assert blamed(report) == "p_product"


SIZE = 8


def recurrent(kind, results, direction="forward", lengths=""):
    """Weights so large that a bound over all 16 steps would say nothing."""
    random, count = np.random.default_rng(2), 1 + (direction == "bidirectional")
    shape = (count, {"RNN": 1, "GRU": 3}.get(kind, 4) * SIZE, SIZE)
    arrays = {name: random.normal(0, 0.8, shape).astype(np.float32) for name in "WR"}
    operands = ["x", "W", "R", "", lengths]
    if domain := "com.microsoft" * kind.startswith("Dynamic"):
        arrays = {k: np.rint(w * 16).astype(np.int8).transpose(0, 2, 1) for k, w in arrays.items()}
        arrays |= {"s": np.full(count, 1 / 16, np.float32), "z": np.zeros(count, np.int8)}
        operands += ["", "", "", "s", "z", "s", "z"]
    output = "float[T,D,B,H] y" if results[-1] == "y" else "float[D,B,H] h"
    model = model_from(f"(float[16,2,{SIZE}] x) => ({output}) {{}}")
    how = {"domain": domain, "hidden_size": SIZE, "direction": direction}
    model.graph.node.append(helper.make_node(kind, operands, results, "cell", **how))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return with_arrays(model, **arrays, **({lengths: np.int32([16, 9])} if lengths else {}))


def with_one_gate_off(weights):
    off = weights.astype(np.float32)
    (off[..., :SIZE] if weights.dtype == np.int8 else off[:, :SIZE])[...] *= 1.05
    return off


@pytest.mark.parametrize(
    ("form", "source"),
    [
        (("RNN", ["y"]), "watched"),
        pytest.param(("LSTM", ["y"], "bidirectional", "lengths"), "watched", marks=SLOW),
        pytest.param(("LSTM", ["y", "h"]), "prefixes", marks=SLOW),
        pytest.param(("LSTM", ["", "h"]), "watched", marks=SLOW),
        pytest.param(("GRU", ["y"], "reverse"), "file", marks=SLOW),
        pytest.param(("GRU", ["y"]), "target", marks=SLOW),
        pytest.param(("DynamicQuantizeLSTM", ["y"]), "watched", marks=SLOW),
    ],
)
def test_a_recurrent_layer_starts_each_step_from_the_peers_state(form, source):
    model = recurrent(*form)
    assert passes(check_compiler(model, changed("R", lambda r: r), source))
    assert blamed(check_compiler(model, changed("R", with_one_gate_off), source)) == "cell"
