"""Signals, a full disk and a changing file end a command cleanly, and are nobody's verdict."""

import errno
import os
import shlex
import signal
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import qopt
from qopt.analysis.inputs import sample_inputs
from qopt.peers import peer


@pytest.fixture
def scratch(invoke, monkeypatch, tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def shell(script):
    return "--against-command", shlex.join(["sh", "-c", script])


@pytest.mark.parametrize("name", ["TERM", "HUP"])
@pytest.mark.parametrize("command", ["check", "conform"])
def test_a_signal_leaves_no_peer_and_no_draft(qopt_main, examples, scratch, name, command):
    number = signal.Signals[f"SIG{name}"]
    what = [examples / "qdq-conv.mlir"] if command == "check" else ["--only=Conv", "--threads=2"]
    peer = shell(f"echo $$ >> pids; mkdir once && kill -{name} $PPID; exec sleep 600")
    before = signal.signal(number, signal.SIG_DFL)
    try:
        outcome = qopt_main(command, *what, *peer, "--json", "out.json", "--quiet")
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert (outcome.status, outcome.err) == (128 + number, "")
    assert sorted(os.listdir()) == ["once", "pids", "scratch"] and not os.listdir(scratch)
    for pid in Path("pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.parametrize("script", ["echo 'No space left on device'; exit 1", "kill -XFSZ $$"])
def test_a_peer_without_room_gets_no_verdict(qopt_main, examples, scratch, script):
    outcome = qopt_main("check", examples / "qdq-conv.mlir", *shell(f"ulimit -c 0; {script}"))
    assert outcome.is_refusal(str(scratch), "TMPDIR")


def test_a_full_temporary_folder_is_named(examples, scratch, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(peer, "save_arrays", fail)
    with pytest.raises(qopt.Error, match=r"scratch: cannot write.*No space"):
        qopt.check(qopt.load(examples / "qdq-conv.mlir"), against_command="true")


def test_a_log_that_is_rewritten_is_named(qopt_opt, examples):
    module = qopt.load(model := examples / "qdq-conv.mlir")
    log = qopt_opt(model, "-p", "cse,lower-to-integer", "--mlir-print-ir-after-all").err
    Path("passes.log").write_text(log)

    def samples():
        Path("passes.log").write_text("")
        yield sample_inputs(module)

    with pytest.raises(qopt.Error, match=r"passes\.log: it has changed"):
        qopt.check(module, data=samples(), against="passes.log", quiet=True)


def test_weights_that_change_between_samples_are_no_verdict(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]>
        g (int8[1, 512] x) => (float[1, 512] y) <float s = {0.5}> {
            a = DequantizeLinear(x, s)
            b = DequantizeLinear(w, s)
            y = MatMul(a, b)
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((512, 512), "i1"), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")

    def samples():
        yield np.ones((1, 512), "i1")
        with open(tmp_path / "weights", "ab") as file:
            file.write(b"more")
        yield np.ones((1, 512), "i1")

    with pytest.raises(qopt.Error, match="weights has changed"):
        qopt.check(qopt.load(tmp_path / "m.onnx"), data=samples(), quiet=True)
