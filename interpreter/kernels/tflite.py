"""The `tflite` ops: the steps of an integer LSTM, and the detection post-process."""

from typing import Any

import numpy as np

from ...dialects import tflite
from ...numerics.arrays import Array
from ...numerics.quantization import Quantization
from ..registry import kernel
from . import fused
from .fused import Reader, RealResult, formula

formula(tflite.LstmMulOp)(fused.mul)


@formula(tflite.LstmProductOp)
def lstm_product(op: tflite.LstmProductOp, dq: Reader, *operands: Any) -> RealResult:
    x, w, bias, addend = operands
    total = dq(x, op.x_quant) @ dq(w, op.w_quant)
    if bias is not None:
        step = op.x_quant.real_scale * op.w_quant.real_scale
        total = total + dq(bias, Quantization(step, np.array(0)))
    return RealResult(total if addend is None else total + dq(addend, op.y_quant), op.y_quant)


@formula(tflite.LstmActivationOp)
def lstm_activation(op: tflite.LstmActivationOp, dq: Reader, x: Array) -> RealResult:
    real = dq(x, op.x_quant)
    value = np.tanh(real) if op.function == "tanh" else 1 / (1 + np.exp(-real))
    return RealResult(value, op.y_quant)


def _corners(encoded: Array, anchors: Array, scales: Array) -> Array:
    """Centres and sizes are computed in float64, and rounded to float32 before they are added."""
    relative, anchors = encoded[:, :4].astype(np.float64) / scales, anchors.astype(np.float64)
    centres = (relative[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (0.5 * np.exp(relative[:, 2:]) * anchors[:, 2:]).astype(np.float32)
    return np.concatenate([centres - halves, centres + halves], 1)


def _best_first(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")


def _suppress(op: tflite.DetectionPostProcessOp, boxes: Array, scores: Array, most: int) -> Array:
    """The indices of the best boxes, none of which overlaps a better one too much."""
    left = np.flatnonzero(scores >= np.float32(op.score_threshold))
    left = left[_best_first(scores[left])]
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    kept: list[int] = []
    while left.size and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        low = np.maximum(boxes[best, :2], boxes[left, :2])
        high = np.minimum(boxes[best, 2:], boxes[left, 2:])
        shared = np.maximum(high - low, 0).prod(1)
        overlap = shared / (areas[best] + areas[left] - shared)
        left = left[~(overlap > np.float32(op.iou_threshold))]
    return np.array(kept, np.intp)


@kernel(tflite.DetectionPostProcessOp)
def detect(
    op: tflite.DetectionPostProcessOp, encoded: Array, scores: Array, anchors: Array
) -> tuple[Array, ...]:
    boxes, scores = _corners(encoded[0], anchors, op.scales), scores[0, :, -op.classes :]
    if op.regular:
        kept = [_suppress(op, boxes, column, op.detections_per_class) for column in scores.T]
        chosen = np.concatenate(kept)
        classes = np.repeat(np.arange(op.classes), [len(indices) for indices in kept])
        best = _best_first(scores[chosen, classes])[: op.max_detections]
        chosen, classes, rows = chosen[best], classes[best], np.arange(count := len(best))
    else:
        chosen = _suppress(op, boxes, scores.max(1), op.max_detections)
        classes = _best_first(scores[chosen])[:, : op.classes_per_detection]
        count, each = classes.shape
        rows = np.arange(op.rows).reshape(-1, op.classes_per_detection)[:count, :each]
        chosen = chosen[:, None]
    table = np.zeros((1, op.rows, 6), np.float32)
    table[0, rows, :4] = boxes[chosen]
    table[0, rows, 4], table[0, rows, 5] = classes, scores[chosen, classes]
    return table[..., :4], table[..., 4], table[..., 5], np.array([count], np.float32)
