"""Valid inputs for every reader, and seeded mutants of them."""

import dataclasses
import functools
import random
import re
import subprocess
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format, text_format
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import qopt
from qopt.checks.conform.cases.graphs import LAYERS, random_graph
from qopt.numerics.targets import TARGETS
from qopt.passes.pipelines import lowering_passes, run_pass

from . import mutations, tflite_cases
from .random_layers import random_layer

TESTS = Path(__file__).parent.parent
READERS = {
    "onnx": 9,
    "qopt text": 12,
    "torch-mlir text": 5,
    "onnx text": 2,
    "tensors": 2,
    "target": 1,
    "tflite": 4,
}
"""With each one's share of the mutants."""
MUTANTS_OF_ONE = 6
SAMPLES = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


class Corpus:
    """With `wide`, it takes in ONNX's conformance cases and what torch-mlir's tools write."""

    def __init__(self, wide: bool) -> None:
        cases = tomllib.loads((TESTS / "cases.toml").read_text()).values()
        self.cases = [onnx.parser.parse_model(case["model"]) for case in cases]
        self.conformance = list(_conformance_models()) if wide else self.cases
        paths = sorted([*TESTS.parent.glob("examples/*.mlir"), *TESTS.rglob("*.mlir")])
        texts = [re.sub(r"(?m)^ *//.*\n", "", path.read_text()) for path in paths]
        self.torch_mlir = [text for text in texts if "!torch.vtensor" in text]
        self.functions = [
            function
            for text in texts
            if text not in self.torch_mlir
            for function in re.findall(r"(?ms)^ *func\.func .*?return.*?^ *}", text)
        ]
        if wide:
            layers = [random_layer(0, kind)[0] for kind in LAYERS]
            models = [*self.cases, *layers, *self.conformance[::12]]
            self.torch_mlir += [text for model in models for text in _torch_mlir_texts(model)]

    def model(self, rng):
        match rng.randrange(8):
            case 0:
                return rng.choice(self.cases)
            case 1:
                return random_graph(rng.randrange(10**6))[0]
            case 2 | 3 | 4:
                return random_layer(rng.randrange(10**6), rng.choice(list(LAYERS)))[0]
        return rng.choice(self.conformance)

    def text(self, rng):
        """qopt's own text, at any stage on the way to any target."""
        if rng.random() < 0.25:
            return rng.choice(self.functions)
        passes = lowering_passes(rng.choice(["integer"] * 4 + list(TARGETS)))
        try:
            module = qopt.load(self.model(rng))
            for step in passes[: rng.choice((0, 2, 3, 4, 7, 7, 7))]:
                run_pass(step, module)
        except qopt.Error:
            return self.text(rng)
        return str(module)

    def mutant(self, seed: int) -> tuple[str, str, bytes]:
        """The reader that it is for, the file's suffix, and its content."""
        rng = random.Random(seed)

        def damaged(damage, valid):
            for _ in range(rng.choice((1, 1, 1, 1, 2, 3))):
                valid = damage(rng, valid)
            return valid

        reader, valid = _source(self, seed // MUTANTS_OF_ONE)
        match reader:
            case "onnx":
                model = damaged(mutations.damage_model, valid)
                suffix, data = ".onnx", model.SerializeToString()
            case "onnx text":
                printers = (text_format.MessageToString, json_format.MessageToJson)
                text = rng.choice([*printers, *[onnx.printer.to_text] * 3])(valid)
                suffix, data = ".onnxtxt", damaged(mutations.damage_text, text).encode()
            case "qopt text" | "torch-mlir text":
                suffix, data = ".mlir", damaged(mutations.damage_mlir, valid).encode()
            case "tflite":
                suffix, data = ".tflite", damaged(tflite_cases.damage, valid)
            case "tensors":
                suffix = rng.choice((".npy", ".npz", ".npz", ".pb", ".bin"))
                data = mutations.damage_tensor(rng, SAMPLES, suffix)
            case _:
                text = _target_text(rng)
                text = mutations.damage_text(rng, text) if rng.random() < 0.5 else text
                suffix, data = ".toml", text.encode()
        if rng.random() < 0.12:
            data = damaged(mutations.damage_bytes, data)
        return reader, suffix, data


@functools.lru_cache(1)
def _source(corpus, seed):
    """A reader, and a valid input if it reads models. Making one costs more than most mutants."""
    rng = random.Random(f"source {seed}")
    match reader := rng.choices(list(READERS), list(READERS.values()))[0]:
        case "qopt text":
            return reader, corpus.text(rng)
        case "torch-mlir text":
            return reader, rng.choice(corpus.torch_mlir)
        case "tflite":
            return reader, tflite_cases.build(rng.choice(list(tflite_cases.CASES)))[0]
    return reader, corpus.model(rng)


def _target_text(rng):
    """A mixture of the built-in targets' choices, with any widths."""
    choices = {"base": rng.choice(list(TARGETS))}
    for field in rng.sample(dataclasses.fields(qopt.Target), rng.randrange(6)):
        built_in = getattr(rng.choice(list(TARGETS.values())), field.name)
        choices[field.name] = rng.randrange(66) if field.type is int else built_in
    return "".join(f"{name} = {value!r}\n".replace("'", '"') for name, value in choices.items())


def _conformance_models():
    """Each with all inputs but the first as constants, so that shapes and axes are valid."""
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    for case in cases:
        graph, values = case.model.graph, case.data_sets[0][0]
        if len(graph.node) != 1 or graph.node[0].op_type not in mutations.ONNX_OPS:
            continue
        if all(isinstance(v, np.ndarray | np.generic) and v.size < 2000 for v in values):
            for port, value in zip(graph.input[1:], values[1:], strict=True):
                graph.initializer.append(numpy_helper.from_array(np.asarray(value), port.name))
            del graph.input[1:]
            yield case.model


def _torch_mlir_texts(model):
    """The model as torch-mlir imports it, and at its torch level, as far as it can."""
    from torch_mlir import ir
    from torch_mlir.dialects import torch
    from torch_mlir.extras import onnx_importer

    torch.register_dialect(context := ir.Context())
    try:
        info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model))
        module = info.create_module(context=context).operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    except onnx_importer.OnnxImportError:
        return
    yield (text := module.get_asm(assume_verified=True))
    command = ["torch-mlir-opt", "--torch-onnx-to-torch-backend-pipeline"]
    if lowered := subprocess.run(command, input=text, capture_output=True, text=True).stdout:
        yield lowered
