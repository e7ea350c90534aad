"""qopt-opt's flags, above all those where xDSL's own driver surprises."""

import os
from pathlib import Path

import onnx.parser
import pytest

VALID = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = onnx.Flatten(%x) {axis = 0} : tensor<1x2xf32>
  func.return %x : tensor<2xf32>
}
"""
INVALID = VALID.replace("1x2xf32", "2x1xf32")
UNPARSABLE = VALID.replace("{axis", "{{axis")


@pytest.mark.parametrize("arguments", [[], ["-"], ["-f", "mlir", "-t", "mlir", "-o", "-"]])
def test_reads_stdin(qopt_opt, arguments):
    done = qopt_opt(*arguments, stdin=VALID)
    assert (done.status, done.err) == (0, "")
    assert "onnx.Flatten(%x) {axis = 0}" in done.out


@pytest.mark.parametrize("arguments", [[], ["-f", "onnx"], ["--split-input-file"]])
def test_reads_onnx_from_stdin(qopt_opt, arguments):
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    data = onnx.parser.parse_model(text).SerializeToString()
    assert "onnx.Relu" in qopt_opt(*arguments, stdin=data).out


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["absent.mlir"], "", ["absent.mlir", "No such file"]),
        (["."], "", ["directory"]),
        ([], UNPARSABLE, ["<stdin>:2:"]),
        ([], INVALID, ["<stdin>:2:", "onnx.Flatten"]),
        (["-f", "onnx"], VALID, ["<stdin>"]),
        (["-p", "no-such-pass"], VALID, ["no-such-pass"]),
        (["-p", "lower-to-integer{target=abacus}"], VALID, ["abacus"]),
        (["-p", "clean-up{"], VALID, []),
        (["-o", "absent/out.mlir"], VALID, ["absent/out.mlir", "cannot write"]),
        (["-o", "absent/"], VALID, ["absent/", "directory"]),
        (["--check-each"], VALID, ["-p"]),
        (["--input", "2xf32=1"], VALID, ["--check-each"]),
        (["--no-implicit-module"], VALID, ["module"]),
        (["-p", "dce", "-p", "cse"], VALID, ["-p once"]),
    ],
)
def test_refuses_briefly(qopt_opt, arguments, stdin, words):
    done = qopt_opt(*arguments, stdin=stdin)
    assert done.is_refusal(*words), done
    assert not done.out


@pytest.mark.parametrize("bad", [INVALID, UNPARSABLE])
def test_a_file_without_comments_expects_no_error(qopt_opt, bad):
    done = qopt_opt("--verify-diagnostics", stdin=bad)
    assert done.status == 1 and "unexpected error: <stdin>:2:" in done.err
    assert qopt_opt("--verify-diagnostics", stdin=VALID).status == 0


def test_a_failure_leaves_the_output_file_whole(qopt_opt):
    Path("out.mlir").write_text("before")
    text = f"{VALID}// -----\n{INVALID}"
    assert qopt_opt("--split-input-file", "-o", "out.mlir", stdin=text).is_refusal("<stdin>:7:")
    assert os.listdir() == ["out.mlir"] and Path("out.mlir").read_text() == "before"


def test_rewrites_a_file_in_place(qopt_opt):
    Path("model.mlir").write_text(VALID)
    assert qopt_opt("model.mlir", "-p", "clean-up", "-o", "model.mlir").status == 0
    assert Path("model.mlir").read_text() == qopt_opt("-p", "clean-up", stdin=VALID).out


@pytest.mark.parametrize("encode", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-16")])
def test_splits_only_at_whole_lines(qopt_opt, encode):
    named = VALID.replace("1x2xf32>", '1x2xf32> loc("a // ----- b") // -----')
    done = qopt_opt("--split-input-file", stdin=encode(f"{named}// -----\n{VALID}"))
    assert done.out.splitlines().count("// -----") == 1
    assert done.out.count("onnx.Flatten") == 2 and 'loc("a // ----- b")' in done.out


def test_each_part_keeps_its_blobs(qopt_opt, examples):
    text = (examples / "bias-scale.mlir").read_text()
    done = qopt_opt("--split-input-file", stdin=f"{text}// -----\n{text}")
    first, second = done.out.split("// -----\n")
    assert first == second and "[6, -8, 2, 14, 11," in first


@pytest.mark.parametrize("more", [[], ["--check-each"]])
def test_watching_passes_goes_to_stderr_and_includes_the_last(qopt_opt, examples, more):
    arguments = (examples / "bias-scale.mlir", "-p", "fold-constants,convert-onnx-to-torch")
    plain = qopt_opt(*arguments).out
    done = qopt_opt(*arguments, "--print-between-passes", "--time-passes", *more)
    assert done.out == plain
    assert f"// After convert-onnx-to-torch:\n{plain}" in done.err
    assert done.err.count(" took ") == 2


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--print-op-generic"], '"onnx.Flatten"(%x) <{axis = 0'),
        (["--print-op-generic", "--print-no-properties"], '"onnx.Flatten"(%x) {axis = 0'),
        (["--print-debuginfo"], 'loc("<stdin>":2:3)'),
    ],
)
def test_print_styles_read_back(qopt_opt, flags, text):
    printed = qopt_opt(*flags, stdin=VALID).out
    assert text in printed
    assert qopt_opt(stdin=printed).out == qopt_opt(stdin=VALID).out


def test_unregistered_ops_need_the_flag(qopt_opt):
    text = VALID.replace("  func.return", '  "other.op"(%x) : (tensor<2xf32>) -> ()\n  func.return')
    assert qopt_opt(stdin=text).is_refusal("other.op")
    assert '"other.op"(%x)' in qopt_opt("--allow-unregistered-dialect", stdin=text).out
    text = text.replace("1x2xf32", "2x1xf32")
    assert qopt_opt("--allow-unregistered-dialect", stdin=text).is_refusal("onnx.Flatten")


def test_check_each_names_a_wrong_pass_and_writes_nothing(qopt_opt, examples, rounded_bias):
    done = qopt_opt(
        examples / "bias-scale.mlir",
        *("-p", "lower-to-integer", "-o", "out.mlir", "--check-each"),
        *("--input", "1x24x8x8xf32=0"),
    )
    assert done.status == 1 and "clean-up" in done.err
    assert not os.listdir()


@pytest.mark.parametrize(("count", "lines"), [(2, 3), (40, 2)])
def test_lists_what_stays_float_and_groups_a_long_list(qopt_opt, count, lines):
    ops = "".join(f"%{i + 1} = onnx.Mul(%{i}, %0) : tensor<2xf32>\n" for i in range(count))
    text = (
        VALID.splitlines()[0].replace("%x", "%0") + f"{ops}func.return %{count} : tensor<2xf32>}}"
    )
    done = qopt_opt("-p", "lower-to-integer", stdin=text)
    assert done.status == 0 and done.err.startswith(f"{count} ops stay float")
    assert len(done.err.splitlines()) == lines
