"""Build models with onnxruntime's rarer quantized ops into build/models/, and check each.

MiniLM and ResNet-18 have trained weights. The U-Net's are seeded. onnxruntime is wrong on one
layer of ResNet-18, as docs/walkthrough.md shows, so only qopt's own passes decide the exit status.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import models
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from language_models import MINILM
from runtime import onnxruntime

import qopt

_LEVELS = onnxruntime.GraphOptimizationLevel


def _minilm() -> onnx.ModelProto:
    return onnx.load(hf_hub_download(MINILM, "onnx/model.onnx"))


def _minilm_gather(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # The quantizer raises the opset for int4, but does not convert the nodes.
    source = onnx.version_converter.convert_version(_minilm(), 21)
    quantizer = MatMulNBitsQuantizer(source, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _minilm_bnb4(path: Path) -> None:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(_minilm(), MatMulBnb4Quantizer.NF4, block_size=64)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _optimized(form: str, level: Any, path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    onnxruntime.InferenceSession(models.model("resnet18", form), options)


def _float_unet(example: np.ndarray) -> onnx.ModelProto:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> nn.Module:
        first, second = (nn.Conv2d(width, outputs, 3, padding=1) for width in (inputs, outputs))
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

    class Level(nn.Module):
        def __init__(self, inputs: int, width: int, inner: nn.Module) -> None:
            super().__init__()
            self.down, self.up = block(inputs, width), block(3 * width, width)
            upsample = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=width > 8)
            self.inner = nn.Sequential(nn.MaxPool2d(2), inner, upsample)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            skip = self.down(x)
            return self.up(torch.cat([skip, self.inner(skip)], 1))

    torch.manual_seed(0)
    net = nn.Sequential(Level(3, 8, Level(8, 16, block(16, 32))), nn.Conv2d(8, 2, 1))
    file: Any = BytesIO()
    arguments = (torch.from_numpy(example),)
    torch.onnx.export(net.eval(), arguments, file, dynamo=False, input_names=["x"])
    return onnx.load_from_string(file.getvalue())


def _unet(path: Path) -> None:
    from onnxruntime import quantization

    images = np.load(models.photographs("calibration"))["x"][:, None, :, ::4, ::4].copy()
    batches = ({"x": image} for image in images)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(batches, None)

    quantization.quantize_static(
        _float_unet(images[0]),
        path,
        Reader(),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
    )


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm-4bit-gather": _minilm_gather,
    "minilm-bnb4": _minilm_bnb4,
    **{
        f"resnet18-{form}-{name}": partial(_optimized, form, level)
        for form in ("qdq", "qoperator")
        for name, level in (
            ("extended", _LEVELS.ORT_ENABLE_EXTENDED),
            ("all", _LEVELS.ORT_ENABLE_ALL),
        )
    },
    "unet-qoperator": _unet,
}


def model(name: str) -> Path:
    """The file of one of `MODELS`, built if it is missing."""
    return models._cached(f"{name}.onnx", MODELS[name])


def is_right(name: str) -> bool:
    """Check qopt's passes and onnxruntime on one model, and print a line about each."""
    module, verdicts = qopt.load(model(name)), dict[str, str]()
    for subject, against in (("passes", None), ("onnxruntime", "onnxruntime")):
        start = time.perf_counter()
        verdicts[subject] = qopt.check(module, against=against, quiet=True).verdict
        seconds = time.perf_counter() - start
        print(f"{name:28} {subject:12} {seconds:6.1f} s  {verdicts[subject]}", flush=True)
    return verdicts["passes"] in ("exact", "rounding")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    right = [is_right(name) for name in parser.parse_args().models]
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
