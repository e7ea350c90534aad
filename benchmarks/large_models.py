"""Check a 4-bit SmolLM2-135M with its key-value cache, and print the time and the memory it takes.

Exits with 1 if a check fails, or if `qopt check MODEL` exceeds its budget.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_SECONDS, COPIES_OF_FILE, FIXED_MEGABYTES = 60, 3, 500


def _export(path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    net = AutoModelForCausalLM.from_pretrained(
        SMOLLM, attn_implementation="eager", dtype=torch.float32
    )

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, tokens: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
            cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            # The library's own causal mask does not trace.
            places = torch.arange(mask.shape[1])
            is_earlier = places <= places[past[0].shape[2] :, None]
            bias = torch.where(is_earlier & mask[:, None, None].bool(), 0, torch.finfo().min)
            logits = self.net(tokens, bias, positions, cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    config = net.config
    entries = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    axes = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "past_sequence + sequence"}
    past = {f"past_key_values.{entry}": {0: "batch", 2: "past_sequence"} for entry in entries}
    present = {f"present.{entry}": {0: "batch", 2: "total_sequence"} for entry in entries}
    tokens = torch.tensor([[5, 6]]), torch.ones(1, 5, dtype=torch.int64), torch.tensor([[3, 4]])
    cache = [torch.zeros(1, config.num_key_value_heads, 3, config.head_dim) for _ in entries]
    torch.onnx.export(
        Step().eval(),
        (*tokens, *cache),
        path,
        dynamo=False,
        opset_version=17,
        input_names=["input_ids", "attention_mask", "position_ids", *past],
        output_names=["logits", *present],
        dynamic_axes=axes | past | present,
    )


def _smollm_4bit(path: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    with TemporaryDirectory() as folder:
        _export(exported := Path(folder, "float.onnx"))
        quantizer = MatMulNBitsQuantizer(onnx.load(exported), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _built_model() -> Path:
    """Built in a process of its own, since a child's peak memory starts at its parent's."""
    built = subprocess.check_output([sys.executable, __file__, "--build"], text=True)
    return Path(built.splitlines()[-1])


def measure(model: Path, *flags: str) -> tuple[int, float, float]:
    """The exit status, CPU seconds and peak megabytes of one check, its peer included."""
    process = subprocess.Popen(["qopt", "check", model, *flags], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a model to check instead")
    parser.add_argument("--build", action="store_true", help="only build the model")
    arguments = parser.parse_args()
    if arguments.build:
        from models import _cached

        print(_cached("smollm2-4bit.onnx", _smollm_4bit))
        return 0
    model = arguments.model or _built_model()
    size = sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*")) / 1e6
    budget = COPIES_OF_FILE * size + FIXED_MEGABYTES
    print(f"{model.name}: {size:.0f} MB, so the budget is {MOST_SECONDS} s and {budget:.0f} MB")
    missed = False
    for flags in ([], ["--against", "onnxruntime"]):
        status, seconds, megabytes = measure(model, *flags)
        name, outcome = " ".join(["check", *flags]), "failed" if status else "passed"
        print(f"{name:28} {outcome} {seconds:6.1f} s {megabytes:6.0f} MB", flush=True)
        missed |= bool(status) or (not flags and (seconds > MOST_SECONDS or megabytes > budget))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
