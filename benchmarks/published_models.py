"""Load, lower and check models as they are published, and compare them with onnxruntime.

They are built into build/models/. Existing files are kept. The time is that of all three steps.
In a quantized model, one flipped tie spreads and lowers the SQNR; the verdicts are by layer.
"""

import argparse
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import language_models
import numpy as np
from huggingface_hub import hf_hub_download
from models import _cached
from runtime import onnxruntime

import qopt
from qopt.analysis.inputs import sample_inputs


def _download(repository: str, file: str, path: Path) -> None:
    shutil.copyfile(hf_hub_download(repository, file), path)


def _dynamic(name: str, path: Path) -> None:
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    # ONNX infers no types behind a fused op.
    options = {"DefaultTensorType": TensorProto.FLOAT}
    with tempfile.TemporaryDirectory() as scratch:  # The quantizer writes beside its input.
        quantize_dynamic(shutil.copy(model(name), scratch), path, extra_options=options)


def _minilm_fused(path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    source = hf_hub_download(language_models.MINILM, "onnx/model.onnx")
    fused = optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(path))


def _minilm_optimized(path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(language_models.model("minilm-dynamic"), options)


def _tagger(cell: str, path: Path) -> None:
    """Two bidirectional layers and a linear one, with seeded weights."""
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = getattr(torch.nn, cell)(40, 64, 2, batch_first=True, bidirectional=True)
            self.head = torch.nn.Linear(128, 10)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.head(self.layers(x)[0])

    torch.manual_seed(0)
    torch.onnx.export(
        Tagger().eval(),
        (torch.zeros(1, 12, 40),),
        path,
        dynamo=False,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in "xy"},
    )


def _detector(path: Path) -> None:
    """A small seeded backbone whose anchors pass a threshold, NonMaxSuppression and a Gather."""
    import torch

    class Suppress(torch.autograd.Function):
        @staticmethod
        def forward(_, boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return torch.zeros(1, 3, dtype=torch.int64)  # Tracing needs only the type.

        @staticmethod
        def symbolic(graph, boxes, scores):
            limits = torch.tensor([20]), torch.tensor([0.5]), torch.tensor([0.3])
            constants = [graph.op("Constant", value_t=limit) for limit in limits]
            return graph.op("NonMaxSuppression", boxes, scores, *constants, center_point_box_i=1)

    class Detector(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            convs = [torch.nn.Conv2d(a, b, 3, 2, 1) for a, b in ((3, 16), (16, 32), (32, 64))]
            layers = [layer for conv in convs for layer in (conv, torch.nn.SiLU())]
            self.layers = torch.nn.Sequential(*layers, torch.nn.Conv2d(64, 4 + 3, 1))

        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            anchors = (self.layers(x) * 20).flatten(2).sigmoid()
            boxes = anchors[:, :4].transpose(1, 2)
            kept = Suppress.apply(boxes, anchors[:, 4:])
            return boxes[0, kept[:, 2]], kept[:, 1]

    torch.manual_seed(0)
    example = (torch.zeros(1, 3, 64, 64),)
    torch.onnx.export(Detector().eval(), example, path, dynamo=False, input_names=["x"])


def _static(name: str, path: Path) -> None:
    from onnxruntime.quantization import quantize_static

    class Reader:
        samples = iter([sample_inputs(qopt.load(model(name)))])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.samples, None)

    with tempfile.TemporaryDirectory() as scratch:
        quantize_static(shutil.copy(model(name), scratch), path, Reader())


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm-fused": _minilm_fused,
    "minilm-fused-dynamic": partial(_dynamic, "minilm-fused"),
    "minilm-optimized": _minilm_optimized,
    "lstm-float": partial(_tagger, "LSTM"),
    "lstm-dynamic": partial(_dynamic, "lstm-float"),
    "gru-float": partial(_tagger, "GRU"),
    "gru-dynamic": partial(_dynamic, "gru-float"),
    "detector-float": _detector,
    "detector-qdq": partial(_static, "detector-float"),
    "kokoro": partial(
        _download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"
    ),
    "piper": partial(
        _download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
}

# Runtimes draw different random numbers, so for the SQNR these inputs switch the noise off.
NOISELESS = {"piper": {"scales": np.float32([0, 1, 0])}}


def model(name: str) -> Path:
    """The file of one of `MODELS`, built if it is missing."""
    return _cached(f"{name}.onnx", MODELS[name])


def _distance(path: Path, inputs: dict[str, np.ndarray], found: dict[str, np.ndarray]) -> str:
    """The lowest SQNR of an output, against onnxruntime with each node as it stands."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    expected = onnxruntime.InferenceSession(path, options).run(list(found), inputs)
    ratios = []
    for ours, theirs in zip(found.values(), expected, strict=True):
        if ours.shape != theirs.shape:
            return f"shape {ours.shape}, not {theirs.shape}"
        if not np.array_equal(ours, theirs):
            signal = theirs.astype(np.float64)
            ratios.append(np.linalg.norm(signal) / np.linalg.norm(ours - signal))
    return f"{20 * np.log10(np.min(ratios)):.1f} dB" if ratios else "equal"


def row(name: str) -> list[object]:
    path = model(name)
    start = time.perf_counter()
    module = qopt.load(path)
    lowered = qopt.lower(module)
    verdict = qopt.check(module).verdict
    seconds = time.perf_counter() - start
    ops = Counter(op.name for op in lowered.walk())
    inputs = sample_inputs(module) | NOISELESS.get(name, {})
    distance = _distance(path, inputs, qopt.run(lowered, inputs))
    peer = qopt.check(module, against="onnxruntime").verdict
    products = ops["qint.matmul"] + ops["qint.conv"]
    return [name, products, verdict, f"{seconds:.1f} s", distance, peer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    names, failed = parser.parse_args().models, False
    print("| Model | Integer products | Verdict | Time | SQNR | Verdict on onnxruntime |")
    print("|---|---|---|---|---|---|")
    for name in names:
        try:
            cells = row(name)
        except qopt.Error as error:
            cells = [name, "", "refused", "", error, ""]
        failed |= cells[2] in ("wrong", "refused")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
