"""The custom op that ends an SSD."""

import struct
from importlib import import_module
from typing import Any

import numpy as np

from ...dialects.tflite import DetectionPostProcessOp
from ...errors import Error
from .layer import Layer, reads

_DAMAGED = "its options are missing or damaged"
_DEFAULTS = {"detections_per_class": 100.0, "use_regular_nms": 0.0}


def _options(data: object) -> dict[str, float | None]:
    """The numbers in a flexbuffer map. Nothing else is unpacked, since it may nest without end."""
    flexbuffers: Any = import_module("flatbuffers.flexbuffers")
    if not isinstance(data, bytes):
        raise Error(_DAMAGED)
    try:
        entries = flexbuffers.GetRoot(data).AsMap
        if len(entries) > len(data):
            raise Error(_DAMAGED)
        pairs = zip(entries.Keys, entries.Values, strict=True)
        return {
            key.AsKey: x.Value if x.IsNumeric or x.IsBool else None
            for key, x in pairs
            if not (key.AsKey.startswith("_") or x.IsNull)  # Hints for the converter start so.
        }
    except (struct.error, TypeError, ValueError, LookupError, OverflowError, AssertionError):
        raise Error(_DAMAGED) from None


@reads("TFLite_Detection_PostProcess")
def _detection(layer: Layer) -> None:
    unread = _DEFAULTS | _options(layer.op.options)

    def number(name: str) -> float:
        if (value := unread.pop(name, None)) is None:
            raise Error(f"the option {name} is missing, or is no number")
        return float(value)

    def count(name: str) -> int:
        if not 0 <= (value := number(name)) < 2**31:
            raise Error(f"the option {name} is {value:g}")
        return int(value)

    most, each = count("max_detections"), count("max_classes_per_detection")
    with np.errstate(over="ignore"):
        scales = np.array([number(f"{side}_scale") for side in "yxhw"], np.float32)
    results = layer.insert(
        DetectionPostProcessOp,
        [layer.real(index) for index in range(3)],
        *DetectionPostProcessOp.types_for(most * each),
        scales=scales,
        classes=count("num_classes"),
        max_detections=most,
        classes_per_detection=each,
        detections_per_class=count("detections_per_class"),
        score_threshold=number("nms_score_threshold"),
        iou_threshold=number("nms_iou_threshold"),
        regular=bool(number("use_regular_nms")),
    ).results
    if unread:
        raise Error(f"the option {min(unread)} is not supported")
    for tensor in layer.op.outputs:
        tensor.shape = ()  # LiteRT sizes the results itself, whatever the file declares.
    for index, value in enumerate(results):
        layer.give(value, output=index)
