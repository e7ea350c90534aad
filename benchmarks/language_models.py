"""Build the benchmark's quantized transformers into build/models/. Existing files are kept.

All have trained weights, downloaded from Hugging Face.
"""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from huggingface_hub import hf_hub_download
from models import _cached

MINILM = "Xenova/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS = ("input_ids", "attention_mask")
REVIEWS = (
    "It was a dull film, and far too long.",
    "Wonderful!",
    "The actors do their best with a script that gives them nothing to say.",
    "I laughed, I cried, and I bought another ticket.",
    "A thriller without one surprise.",
    "Few first films are as assured, as tender or as funny as this one.",
    "The music is better than the story.",
    "Not bad at all, although the ending comes twenty minutes late.",
)


def _minilm_dynamic(path: Path) -> None:
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), path)


def _minilm_4bit(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")))
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _reviews(tensors: str) -> list[dict[str, Any]]:
    """distilbert's inputs, in padded batches of two sentences."""
    from transformers import AutoTokenizer

    tokenizer, sentences = AutoTokenizer.from_pretrained(DISTILBERT), list(REVIEWS)
    batches = [
        tokenizer(sentences[start : start + 2], padding=True, return_tensors=tensors)
        for start in range(0, len(sentences), 2)
    ]
    return [{name: batch[name] for name in TOKENS} for batch in batches]


def _distilbert_float(path: Path) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification

    net = AutoModelForSequenceClassification.from_pretrained(
        DISTILBERT, attn_implementation="eager"
    )
    torch.onnx.export(
        net.eval(),
        tuple(_reviews("pt")[0].values()),
        path,
        dynamo=False,
        opset_version=17,
        input_names=list(TOKENS),
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in TOKENS}
        | {"logits": {0: "batch"}},
    )


def _distilbert_qdq(path: Path) -> None:
    from onnxruntime import quantization

    batches = iter(_reviews("np"))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(batches, None)

    quantization.quantize_static(onnx.load(model("distilbert-float")), path, Reader())


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm-dynamic": _minilm_dynamic,
    "minilm-4bit": _minilm_4bit,
    "distilbert-float": _distilbert_float,
    "distilbert-qdq": _distilbert_qdq,
}


def model(name: str) -> Path:
    """The file of one of `MODELS`, built if it is missing."""
    return _cached(f"{name}.onnx", MODELS[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    for name in parser.parse_args().models:
        print(model(name), flush=True)


if __name__ == "__main__":
    main()
