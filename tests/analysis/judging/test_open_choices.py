"""A valid choice passes, and a fault beside it does not."""

import numpy as np
import pytest

import qopt
from qopt.analysis.judging.layer import judge_layer, judge_module
from qopt.analysis.layers.cuts import layer_ends, layers_between
from qopt.dialects.program import entry
from support.models import model_of

f32, NAN, INF = np.float32, np.nan, np.inf


def verdicts(nodes, x, *results, **constants):
    """For a peer that gives these `results` of the model's only op, all of which are outputs."""
    model = model_of(nodes, {"x": x}, **constants)
    for name in model.graph.node[-1].output[1:]:
        model.graph.output.add().name = name
    function = entry(qopt.load(model))
    layers = layers_between(function, layer_ends(function))
    traces = [layer.source.trace({function.args[0]: x}) for layer in layers]
    seen = {
        layer.source.output: np.array(got, written[layer.source.output].dtype)
        for layer, written, got in zip(layers, traces, results, strict=True)
    }
    return " ".join(
        judge_layer(layer, written, seen[layer.source.output], siblings=seen)[0].verdict
        for layer, written in zip(layers, traces, strict=True)
    )


@pytest.mark.parametrize(
    ("settings", "values", "indices", "expected"),
    [
        ("sorted = 0", [9, 7, 7], [1, 2, 4], "exact exact"),
        ("sorted = 0", [7, 9, 7], [4, 1, 2], "rounding rounding"),
        ("sorted = 0, largest = 0", [7, 1, 3], [2, 3, 0], "rounding rounding"),
        ("sorted = 1", [7, 9, 7], [4, 1, 2], "wrong wrong"),
        ("sorted = 0", [7, 9, 7], [1, 4, 2], "rounding wrong"),
        ("sorted = 0", [7, 9, 7], [2, 1, 2], "rounding wrong"),
        ("sorted = 0", [7, 9, 3], [2, 1, 0], "wrong wrong"),
    ],
)
def test_an_unsorted_top_k_gives_the_right_set_in_one_order(settings, values, indices, expected):
    nodes, x = f"y, i = TopK<{settings}>(x, k)", f32([3, 9, 7, 1, 7])
    assert verdicts(nodes, x, values, indices, k=np.array([3])) == expected


def test_a_choice_that_cannot_be_seen_is_no_fault_and_no_pass():
    def judged(is_sorted):
        inputs, nodes = {"x": f32([3, 9, 7])}, f"v, i = TopK<sorted = {is_sorted}>(x, k) y = Neg(v)"
        model = model_of(nodes, inputs, k=np.array([2]))
        return judge_module(qopt.load(model), inputs, f32([-7, -9]))[0]

    assert judged(1).verdict == "wrong"
    assert judged(0).verdict == "unjudged" and "onnx.TopK" in judged(0).remedy


@pytest.mark.parametrize(
    ("x", "results", "expected"),
    [
        (0, ([0, 0], 0, 0), "exact rounding exact"),
        (0, ([128, 128], 1 / 255, 128), "exact rounding rounding"),
        (0, ([0, 1], 1, 0), "wrong exact exact"),
        (0, ([0, 0], NAN, 0), "exact wrong exact"),
        (255, ([255, 255], 0, 0), "exact wrong exact"),
    ],
)
def test_zeros_may_have_any_grid(x, results, expected):
    assert verdicts("y, s, z = DynamicQuantizeLinear(x)", f32([x, x]), *results) == expected


@pytest.mark.parametrize(
    ("order", "indices", "expected"),
    [(0, [4, 3], "rounding"), (1, [1, 6], "rounding"), (0, [1, 3], "wrong"), (0, [2, 3], "wrong")],
)
def test_a_pool_may_name_any_equal_peak_of_its_own_window(order, indices, expected):
    nodes = f"y, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2], storage_order = {order}>(x)"
    x = f32([[[[5, 1, 5, 5], [5, 2, 0, 0]]]])
    assert verdicts(nodes, x, [[[[5, 5]]]], [[[indices]]]) == f"exact {expected}"


@pytest.mark.parametrize(
    ("nodes", "x", "valid", "faulty"),
    [
        ("y = ScatterElements(zeros, places, x)", [1, 2, 3], [1, 0, 2], [2, 0, 2]),
        ("y = Cast<to = 3>(x)", [300, NAN, 127.5], [127, -128, 127], [127, 0, -128]),
        ("y = QuantizeLinear(x, one)", [NAN, INF], [77, 255], [0, 0]),
        ("y = Relu(x)", [NAN, -1], [0, 0], [0, -1]),
        ("y = Max(x, one)", [NAN, 2], [1, 2], [1, 1]),
        ("y = ArgMax<axis = 1, keepdims = 0>(x)", [[1, NAN], [2, 2]], [0, 0], [0, 1]),
        ("y = Softmax(x)", [[-INF, -INF], [0, -INF]], [[0, 0], [1, 0]], [[0, 0], [0, 0]]),
    ],
)
def test_only_the_open_elements_are_excused(nodes, x, valid, faulty):
    constants = {"zeros": f32([0, 0, 0]), "places": np.array([0, 2, 0]), "one": f32(1)}
    assert verdicts(nodes, f32(x), valid, **constants) == "rounding"
    assert verdicts(nodes, f32(x), faulty, **constants) == "wrong"


def test_detections_past_the_count_may_be_anything():
    pytest.importorskip("ai_edge_litert")
    from support.litert_files import draw
    from support.tflite import load

    def results(seed):
        drawn = draw(seed, "TFLite_Detection_PostProcess")
        function = entry(load(drawn.data))
        *_, scores, count = layers_between(function, [])
        given = dict(zip(function.args, drawn.inputs, strict=True))
        return scores, scores.source.trace(given), count.source.result(given).item()

    layer, written = next(
        (layer, written)
        for layer, written, count in map(results, range(50))
        if count and not written[layer.source.output][0, -1]
    )
    got = written[layer.source.output].copy()
    got[0, -1] = 1e9
    assert judge_layer(layer, written, got)[0].verdict == "rounding"
    got[0, 0] *= 1.01
    assert judge_layer(layer, written, got)[0].verdict == "wrong"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_rows_of_an_attention_s_padding_may_be_anything(dtype):
    attention = "com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>"
    inputs = {"x": np.random.default_rng(0).normal(size=(2, 3, 24)).astype(dtype)}
    nodes, lengths = f'y, k, v = {attention}(x, "", "", "", "", last, total)', np.int32([2, 1])
    module = qopt.load(model_of(nodes, inputs, last=lengths, total=np.int32(3)))
    got = qopt.run(module, inputs)["y"].copy()
    got[1, 2] = 0
    assert judge_module(module, inputs, got)[0].verdict == "rounding"
    got[1, 1] = 0
    assert judge_module(module, inputs, got)[0].verdict == "wrong"


@pytest.mark.parametrize(("scores", "expected"), [([0.5, 0.5], "unjudged"), ([0.5, 0.4], "wrong")])
def test_either_of_two_boxes_with_one_score_may_be_kept(scores, expected, peer_module):
    peer_module("onnxruntime")
    inputs, boxes = {"x": f32([[scores]])}, f32([[[0, 0, 1, 1], [0, 0, 1, 1.1]]])
    nodes = "y = NonMaxSuppression(boxes, x, most, overlap)"
    model = model_of(nodes, inputs, boxes=boxes, most=np.array([2]), overlap=f32([0.5]))
    assert judge_module(qopt.load(model), inputs, np.array([[0, 0, 1]]))[0].verdict == expected
