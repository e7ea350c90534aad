"""Lower and check the published int8 all-MiniLM-L6-v2, and compare its sentence embeddings."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from runtime import onnxruntime
from transformers import AutoTokenizer

import qopt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = {"float": "onnx/model.onnx", "quantized": "onnx/model_quantized.onnx"}
LENGTHS = (16, 128)
SENTENCES = (
    "The ferry leaves the harbour at dawn.",
    "A boat sets out early in the morning.",
    "Integer arithmetic needs less energy than floating point.",
    "Why does my bread collapse in the oven?",
    "The central bank left interest rates unchanged on Thursday.",
    "She tuned the violin, took a breath, and began the slow movement.",
    "Take two tablets with water after each meal.",
    "Glaciers carved these valleys some 20,000 years ago.",
    "The goalkeeper saved a penalty in the last minute of the match.",
    "Please reset my password.",
    "Bees tell each other where flowers are by dancing.",
    "The tenant must give three months' notice in writing before moving out.",
    "It was a dull film, and far too long.",
    "Light from the nearest star takes over four years to reach us.",
    "Turn left at the church and follow the river until you see a stone bridge.",
    "Thanks!",
)


def model(form: str) -> Path:
    return Path(hf_hub_download(REPOSITORY, FILES[form]))


def tokenize(sentences: Sequence[str], length: int | None = None) -> dict[str, np.ndarray]:
    """The model's inputs, padded or cut to `length`, or else padded to the longest sentence."""
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    padding = "max_length" if length else "longest"
    encoded = tokenizer(list(sentences), padding=padding, truncation=True, max_length=length)
    names = ("input_ids", "attention_mask", "token_type_ids")
    return {name: np.array(encoded[name], np.int64) for name in names}


def embeddings(states: np.ndarray, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """The mean of each sentence's token states, as a unit vector."""
    sums = (states * inputs["attention_mask"][..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def onnxruntime_states(form: str, inputs: dict[str, np.ndarray]) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model(form), options, ["CPUExecutionProvider"])
    return session.run(None, inputs)[0]


def main() -> None:
    source = qopt.load(path := model("quantized"))
    lowered = qopt.lower(source)
    wanted = sum(node.op_type == "MatMulInteger" for node in onnx.load(path).graph.node)
    in_qint = sum(op.name == "qint.matmul" for op in lowered.walk())
    rows = {"Weight matmuls in `qint`": f"{in_qint} of {wanted}"}

    checks = {f"{length} tokens": tokenize(SENTENCES[:2], length) for length in LENGTHS}
    for name, inputs in (checks | {"seeded inputs": None}).items():
        rows[f"Verdict, {name}"] = qopt.check(source, inputs).verdict

    inputs = tokenize(SENTENCES)
    expected = embeddings(onnxruntime_states("float", inputs), inputs)
    for name, states in (
        ("qopt", qopt.run(lowered, inputs)["last_hidden_state"]),
        ("onnxruntime", onnxruntime_states("quantized", inputs)),
    ):
        cosines = (embeddings(states, inputs) * expected).sum(1)
        rows[f"Cosine, {name}"] = f"{cosines.mean():.4f} on average, {cosines.min():.4f} at least"

    print("| Measure | Result |\n|---|---|")
    for name, result in rows.items():
        print(f"| {name} | {result} |")
    sys.exit(in_qint != wanted or "wrong" in rows.values())


if __name__ == "__main__":
    main()
