"""The reference kernels clamp a float layer even if it has no activation: to the finite values."""

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ....dialects.interfaces import Quantizes
from ....dialects.locations import source_name
from ....dialects.onnx.constant import ConstantOp
from ....dialects.onnx.elementwise import ClipOp
from ....dialects.onnx.movement import Movement
from ....dialects.program import FLOAT_RANGE, all_ops, file_traits
from ....dialects.tensors import dtype_of
from ....numerics.targets import Target


def clamp_float_layers(module: ModuleOp, target: Target) -> None:
    """For the layers of a `.tflite` file. A quantize saturates anyway."""
    if target.base not in ("tflite", "tflite-micro") or not (traits := file_traits(module)):
        return
    computing = (op for op in all_ops(module) if not isinstance(op, Movement | ConstantOp))
    for name, op in {source_name(op): op for op in computing}.items():
        if FLOAT_RANGE not in traits.get(name, ()) or isinstance(op, ClipOp) or not op.parent:
            continue
        y = op.result
        is_quantized = all(isinstance(use.operation, Quantizes) for use in y.uses)
        if dtype_of(y) == np.float32 and not is_quantized:
            clip = ClipOp.of([y], y.type)  # Its default bounds are those values.
            clip.location = op.location
            y.replace_uses_with_if(clip.result, lambda use, clip=clip: use.operation is not clip)
            op.parent.insert_op_after(clip, op)
