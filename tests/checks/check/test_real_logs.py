"""The first wrong pass, from logs that torch-mlir and IREE print during the test."""

import functools
import subprocess

import numpy as np
import onnx
import pytest

import qopt
from qopt.cli.main import main
from support.models import model_of
from support.paths import EXAMPLES
from support.torch_mlir import TO_LINALG, TO_TOSA, imported, lowered, with_one_floor

RIGHT = ("exact", "rounding")


@pytest.fixture(scope="module")
def example(tmp_path_factory, peer_command):
    peer_command("torch-mlir-opt")

    @functools.cache
    def example(name):
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        qopt.save(qopt.load(EXAMPLES / f"{name}.mlir"), path)
        return path, imported(onnx.load(path), path)

    return example


def log_of(example, name, pipeline):
    model, text = example(name)
    log = model.with_name("passes.log")
    log.write_text(lowered(text, pipeline, "--mlir-print-ir-after-all")[1])
    return model, log


def checked(model, against, **options):
    return qopt.check(qopt.load(model), against=against, quiet=True, **options).to_json()


@pytest.mark.parametrize(
    ("name", "pipeline", "wrong_pass", "cause"),
    [
        ("per-channel", TO_LINALG, "convert-torch-onnx-to-torch", "bias-unscaled"),
        ("bias-scale", TO_LINALG, "torch-fuse-quantized-ops", "bias-rounded"),
        ("multiplier", TO_TOSA, "convert-torch-to-tosa", "unsigned-as-signed"),
        ("residual-cnn", TO_TOSA, "convert-torch-to-tosa", "unsigned-as-signed"),
    ],
)
def test_torch_mlirs_faults(example, name, pipeline, wrong_pass, cause):
    report = checked(*log_of(example, name, pipeline))
    first = report["first_wrong"]
    assert (first["peer_pass"], first["cause"]) == (wrong_pass, cause)
    assert report["dumps"]["ir_before"] != report["dumps"]["ir_after"] != ""


def test_a_network_is_right_down_to_linalg(example):
    report = checked(*log_of(example, "residual-cnn", TO_LINALG))
    assert report["verdict"] in RIGHT and not report["dumps"]["skipped"]


def test_irees_phases(example, peer_command, tmp_path):
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=vmvx"]
    for name, verdict in (("residual-cnn", "exact"), ("per-channel", "wrong")):
        model, text = example(name)
        flags = ["--compile-to=flow", f"--dump-compilation-phases-to={tmp_path / name}"]
        command = [peer_command("iree-compile"), text, *target, *flags, "-o", tmp_path / "out"]
        subprocess.run(command, check=True)
        report = checked(model, tmp_path / name)
        assert report["verdict"] == verdict
        assert verdict == "wrong" or report["dumps"]["through"] == "global-optimization"


def test_a_dump_that_is_cut_short_or_of_another_model(example, tmp_path, capsys):
    model, log = log_of(example, "residual-cnn", TO_LINALG)
    final = lowered(example("residual-cnn")[1], TO_LINALG)[0]
    (tmp_path / "cut.log").write_text(log.read_text()[:-2000])
    (tmp_path / "cut.mlir").write_text(final[: len(final) // 2])
    (tmp_path / "whole.mlir").write_text(final)
    other = example("multiplier")[0]
    for source, against, words in [
        (model, tmp_path / "cut.log", "cut short"),
        (model, tmp_path / "cut.mlir", "cut short"),
        (other, log, "another model"),
        (other, tmp_path / "whole.mlir", "another model"),
    ]:
        assert main(["check", str(source), "--against", str(against)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line and against.name in line


def narrow_resnet18():
    """Its layers, an eighth as wide, with seeded weights. benchmarks/dumps.py has the real one."""
    rng, nodes, weights = np.random.default_rng(0), [], {}

    def conv(name, x, before, after, kernel, stride):
        spread = (2 / before / kernel**2) ** 0.5
        weights[f"{name}_w"] = rng.normal(0, spread, (after, before, kernel, kernel)).astype("f")
        weights[f"{name}_b"] = rng.normal(0, 0.1, after).astype("f")
        window = f"pads = {[kernel // 2] * 4}, strides = {[stride] * 2}"
        nodes.append(f"[{name}] {name} = Conv<{window}>({x}, {name}_w, {name}_b)")
        return name

    conv("stem", "x", 3, before := 8, 7, 2)
    nodes.append("""r = Relu(stem)
        b0 = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r)""")
    for i, width in enumerate([8, 8, 16, 16, 32, 32, 64, 64]):
        x, stride = f"b{i}", width // before
        nodes.append(f"r{i} = Relu({conv(f'first{i}', x, before, width, 3, stride)})")
        y = conv(f"second{i}", f"r{i}", width, width, 3, 1)
        x = conv(f"skip{i}", x, before, width, 1, 2) if stride > 1 else x
        nodes.append(f"[add{i}] add{i} = Add({y}, {x}) b{i + 1} = Relu(add{i})")
        before = width
    nodes.append("p = GlobalAveragePool(b8) f = Flatten(p) y = Gemm<transB = 1>(f, fc)")
    x = {"x": rng.normal(0, 1, (1, 3, 64, 64)).astype("f")}
    model = model_of(" ".join(nodes), x, fc=rng.normal(0, 0.1, (10, 64)).astype("f"), **weights)
    return qopt.quantize(qopt.load(model), [x]), x


def test_resnet18s_linalg_is_right_until_one_layer_rounds_down(tmp_path, peer_command):
    peer_command("torch-mlir-opt")
    (module, x), model, linalg = narrow_resnet18(), tmp_path / "m.onnx", tmp_path / "linalg.mlir"
    qopt.save(module, model)
    text = lowered(imported(onnx.load(model), model), TO_LINALG)[0]
    linalg.write_text(text)
    assert checked(model, linalg, inputs=x)["verdict"] in RIGHT
    # The input, the stem, the pool and two blocks each round before the second block's sum.
    linalg.write_text(with_one_floor(text, 9))
    layers = checked(model, linalg, inputs=x)["layers"]
    wrong = [(x["name"], x["cause"]) for x in layers if x["verdict"] == "wrong"]
    assert wrong == [("add1", "rounding-mode")]
