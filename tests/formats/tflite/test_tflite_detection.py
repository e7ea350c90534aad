"""TFLite_Detection_PostProcess, against LiteRT."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")

from flatbuffers import flexbuffers

import qopt
from qopt.errors import Error
from qopt.passes.list_float_ops import unverified_ops
from support.tflite import File, load, run_litert, run_qopt

OPTIONS = {
    "max_detections": 25,
    "max_classes_per_detection": 1,
    "num_classes": 4,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def detector(is_float=False, columns=5, coordinates=4, custom=None, **options):
    """A file, and inputs for it. Quantized scores have many ties."""
    rng, f = np.random.default_rng(0), File()
    boxes, scores = (rng.integers(0, 256, (1, 300, n), np.uint8) for n in (coordinates, columns))
    anchors = rng.integers(40, 200, (300, 4), np.uint8)
    if is_float:
        boxes, anchors = np.float32(boxes * 0.03 - 4), np.float32(anchors / 255)
        scores = rng.random(scores.shape, np.float32)
    grids = [None] * 3 if is_float else [(0.03, 117), (1 / 256, 0), (0.0039, 0)]
    operands = [f.input(x.shape, x.dtype, q) for x, q in zip((boxes, scores), grids, strict=False)]
    operands.append(f.constant(anchors, quant=grids[2]))
    custom = custom or bytes(flexbuffers.Dumps(OPTIONS | options))
    outputs = [f.tensor(()) for _ in range(4)]
    f.op("TFLite_Detection_PostProcess", operands, outputs, custom=custom)
    return f.finish(*outputs), [boxes, scores]


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"columns": 4, "coordinates": 6},
        {"nms_score_threshold": 0.99},
        {"nms_score_threshold": 2.0},
        {"is_float": True, "max_classes_per_detection": 3},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 3},
        {"use_regular_nms": True, "is_float": True, "nms_iou_threshold": 0.1},
    ],
    ids=str,
)
def test_the_detections_are_litert_s(case):
    data, inputs = detector(**case)
    *expected, count = run_litert(data, inputs)
    *got, own_count = run_qopt(data, inputs, "tflite")
    assert own_count == count
    rows = int(count[0]) * case.get("max_classes_per_detection", 1)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        # The fast form leaves the other rows as its memory held them.
        np.testing.assert_array_equal(ours[:, :rows], theirs[:, :rows])
        assert not ours[:, rows:].any()


def test_it_checks():
    assert qopt.check(load(detector()[0]), target="tflite").verdict in ("exact", "rounding")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"custom": b"\x05\x24\x01"}, "damaged|is missing"),
        ({"num_classes": 9}, "not one image's boxes, 9 scores"),
        ({"max_detections": -1}, "max_detections is -1"),
        ({"nms_iou_threshold": 0.0}, "IoU threshold"),
        ({"y_scale": "ten"}, "y_scale is missing"),
    ],
)
def test_bad_options_get_one_message(case, message):
    with pytest.raises(Error, match=f"model.tflite: TFLite_Detection_PostProcess.*({message})"):
        load(detector(**case)[0])


def test_a_mul_onto_a_dead_tensor_s_scale_has_litert_s_bits():
    """Published detectors have such scales where a state was always 0 in training."""
    f, x = File(), np.uint8([[0, 1, 200]])
    a = f.input((1, 3), "uint8", (0.02, 0))
    square = f.op("MUL", [a, a], f.tensor((1, 3), "uint8", (3e-35, 0)), "Mul")
    data = f.finish(f.op("ADD", [square, a], f.tensor((1, 3), "uint8", (0.04, 0)), "Add"))
    np.testing.assert_array_equal(run_qopt(data, [x], "tflite")[0], run_litert(data, [x])[0])
    assert not unverified_ops(qopt.lower(load(data), "tflite"))
    bounded = qopt.Target.like("tflite", mul_shift="bounded")
    ((_, reason),) = unverified_ops(qopt.lower(load(data), bounded))
    assert "a shift beyond 31 bits" in reason


def test_an_unknown_option_is_refused_unless_it_is_the_converters():
    load(detector(_output_quantized=True)[0])
    with pytest.raises(Error, match="the option soft_nms_sigma is not supported"):
        load(detector(soft_nms_sigma=0.5)[0])
