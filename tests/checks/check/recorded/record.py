"""Records the peers' faulty outputs, so that the tests outlive the faults.

    python tests/checks/check/recorded/record.py torch-mlir iree
    valgrind --tool=none python tests/checks/check/recorded/record.py onnxruntime

valgrind presents an x86 processor with AVX2 and no VNNI. The two .onnx files are layers of the QDQ
ResNet-18 of benchmarks/models.py, cut to 16 output channels and 8 x 8 pixels of a held-out picture.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

import qopt

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
FUSE = ["--torch-onnx-to-torch-backend-pipeline", "--torch-fuse-quantized-ops", "--canonicalize"]


def torch_mlir():
    source, fused = ROOT / "examples/bias-scale.mlir", HERE / "bias-scale-fused.mlir"
    subprocess.run(["torch-mlir-opt", source, *FUSE, "-o", fused], check=True)


def iree():
    from qopt.peers.onnx_models import OnnxHandover
    from qopt.peers.registry import find_peer

    x = np.random.default_rng(0).integers(0, 256, (1, 2, 7, 7), np.uint8)
    with find_peer("iree") as peer:
        model = OnnxHandover(qopt.load(ROOT / "examples/per-channel.mlir")).plain
        y = peer.run(model, {"x": x})["y"]
    np.savez_compressed(HERE / "per-channel-iree.npz", x=x, y=y)


def onnxruntime():
    import onnxruntime

    for name in ("conv1", "layer1.0.conv1"):
        session = onnxruntime.InferenceSession(HERE / f"resnet18-{name}.onnx")
        x = np.load(HERE / f"resnet18-{name}.npz")["x0"]
        np.savez_compressed(HERE / f"resnet18-{name}.npz", x0=x, y=session.run(None, {"x0": x})[0])


if __name__ == "__main__":
    for peer in sys.argv[1:]:
        globals()[peer.replace("-", "_")]()
