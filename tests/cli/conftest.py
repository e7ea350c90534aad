"""The commands, run in this process and in an empty folder."""

import io
from dataclasses import dataclass

import pytest

from qopt.cli import main, opt
from support.paths import EXAMPLES


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def is_refusal(self, *words):
        """Exit 2, with one short message that has all of `words`."""
        short = len(self.err) < 600 and "Traceback" not in self.err
        return self.status == 2 and short and all(word in self.err for word in words)


@pytest.fixture
def invoke(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def invoke(command, arguments, stdin):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        try:
            status = command([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return invoke


@pytest.fixture
def qopt_main(invoke):
    return lambda *arguments: invoke(main.main, arguments, "")


@pytest.fixture
def qopt_opt(invoke):
    return lambda *arguments, stdin="": invoke(opt.main, arguments, stdin)


@pytest.fixture(scope="session")
def examples():
    return EXAMPLES


@pytest.fixture
def rounded_bias(monkeypatch):
    """Make `clean-up` round a bias onto a grid of 0.5, which is bias-scale.mlir's fault."""
    import numpy as np

    from qopt.dialects import qint
    from qopt.dialects.properties import encode_array
    from qopt.passes.pipelines import PASSES

    original = PASSES["clean-up"].apply

    def apply(self, context, module):
        original(self, context, module)
        for op in module.walk():
            if isinstance(op, qint.DequantizeOp) and op.bias is not None:
                op.properties["bias"] = encode_array(np.round(op.bias * 2) / 2)

    monkeypatch.setattr(PASSES["clean-up"], "apply", apply)
