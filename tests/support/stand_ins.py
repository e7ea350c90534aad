"""Small files and values for the names that the docs use, such as `model.onnx` and `module`."""

import io
import sys
from functools import cache

import numpy as np
from onnx import TensorProto

import qopt
from support.paths import EXAMPLES

from .small_models import Network

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32)


def _float_model():
    net = Network()
    x = net.add("Conv", "/stem/Conv", "x", net.normal(4, 3, 3, 3, gain=0.2), strides=[3, 3])
    x = net.add("Flatten", "/Flatten", net.add("Relu", "/stem/Relu", x))
    x = net.add("Gemm", "/body/Gemm", x, net.normal(16, 16, gain=0.2), net.normal(16), transB=1)
    net.add("Gemm", "/head/Gemm", x, net.normal(4, 16, gain=0.2), net.normal(4), transB=1)
    return net.model([("x", TensorProto.FLOAT, [1, 3, 8, 8])], [1, 4])


@cache
def _quantized():
    # With this target onnxruntime is right on every processor.
    return qopt.quantize(qopt.load(_float_model()), IMAGES, target="onnxruntime-avx2", quiet=True)


def _tflite(path):
    from .tflite import File

    file = File()
    x = file.input((1, 4), "int8", (0.5, 3))
    weights = file.constant(np.arange(-6, 6).reshape(3, 4), "int8", (0.25, 0))
    bias = file.constant([1, -2, 3], quant=(0.125, 0))
    y = file.tensor((1, 3), "int8", (3.0, 0))
    path.write_bytes(
        file.finish(file.op("FULLY_CONNECTED", [x, weights, bias], y, "FullyConnected"))
    )


def _lstm(path):
    from .tflite import lstm

    path.write_bytes(lstm((1, 2, 3), units=2)[0])


def _torch_model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Conv2d(3, 2, 3).eval(), torch.from_numpy(IMAGES[:1])


def _torch_file(path):
    import torch

    model, x = _torch_model()
    buffer = io.BytesIO()
    if path.suffix == ".pt2":
        torch.export.save(torch.export.export(model, (x,)), buffer)
    else:
        torch.jit.save(torch.jit.trace(model, x), buffer)
    path.write_bytes(buffer.getvalue())


def _simulator(path):
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{EXAMPLES}/run_unfused.py" "$@"\n')
    path.chmod(0o755)


FILES = {
    "float.onnx": lambda path: path.write_bytes(_float_model().SerializeToString()),
    "model.tflite": _tflite,
    "lstm.tflite": _lstm,
    "x.npy": lambda path: np.save(path, np.int8([[1, -20, 30, 4]])),
    "simulate": _simulator,
    **dict.fromkeys(["model.onnx", "int8.onnx"], lambda path: qopt.save(_quantized(), path)),
    **dict.fromkeys(["model.pt", "model.pt2"], _torch_file),
    **dict.fromkeys(["photo.npy", "image.npy"], lambda path: np.save(path, IMAGES[:1])),
    **dict.fromkeys(["photos.npz", "samples.npz"], lambda path: np.savez(path, x=IMAGES)),
}
"""Each writes its file to the given path."""

VALUES = {
    "qopt": lambda: qopt,
    "module": _quantized,
    "lowered": lambda: qopt.lower(_quantized()),
    "inputs": lambda: {"x": IMAGES[:1]},
    "images": lambda: IMAGES,
    "samples": lambda: IMAGES,
    "model": lambda: _torch_model()[0],
    "x": lambda: _torch_model()[1],
}
