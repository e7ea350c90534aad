"""Quantize real float models with no options, run them in onnxruntime, and print a table."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import minilm
import models
import numpy as np
import onnx
from run import sqnr
from speed import session

import qopt

Inputs = dict[str, np.ndarray]
CALIBRATION_SENTENCES = 12
OTHER_SENTENCES = (
    *minilm.SENTENCES[CALIBRATION_SENTENCES:],
    "Dogs are loyal companions.",
    "The stock market fell sharply after the announcement.",
    "How do I install Python on Windows?",
    "He scored twice in the final.",
    "Rain is expected across the north tomorrow.",
    "The recipe calls for two eggs and a cup of flour.",
    "Quantum computers use qubits.",
    "I can't find my keys anywhere.",
)


def measure(
    name: str,
    source: Path,
    theirs: Path | None,
    calibration: Inputs,
    inputs: Inputs,
    score: Callable,
) -> None:
    quantized = qopt.quantize(qopt.load(source), calibration, quiet=True)
    expected = session(source).run(None, inputs)[0]
    with tempfile.TemporaryDirectory() as folder:
        qopt.save(quantized, ours := Path(folder, "model.onnx"))
        onnx.checker.check_model(ours, full_check=True)
        scores = [p and score(expected, session(p).run(None, inputs)[0]) for p in (ours, theirs)]
    products = sum(op.name in ("qint.conv", "qint.matmul") for op in qopt.lower(quantized).walk())
    verdict = qopt.check(quantized, {key: value[:1] for key, value in inputs.items()}).verdict
    print(f"| {name} | {scores[0]} | {scores[1] or ''} | {products} | {verdict} |", flush=True)


def main() -> None:
    print("| Model | qopt | onnxruntime's min-max | Products in `qint` | Verdict |")
    print("|---" * 5 + "|")
    photographs = [dict(np.load(models.photographs(x))) for x in ("calibration", "held-out")]
    for name in models.MODELS:
        paths = models.model(name, "float"), models.model(name, "qdq")
        measure(name, *paths, *photographs, lambda *logits: f"{sqnr(*logits):.1f} dB")

    calibration = minilm.tokenize(minilm.SENTENCES[:CALIBRATION_SENTENCES], 32)
    tokens = minilm.tokenize(OTHER_SENTENCES)

    def cosine(*states: np.ndarray) -> str:
        first, second = (minilm.embeddings(x, tokens) for x in states)
        return f"cosine {(first * second).sum(1).mean():.4f}"

    measure("minilm", minilm.model("float"), None, calibration, tokens, cosine)


if __name__ == "__main__":
    main()
