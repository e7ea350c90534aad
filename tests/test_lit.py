"""Runs each folder of the FileCheck suite through lit."""

import subprocess
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "filecheck"


@pytest.mark.parametrize(
    "name", sorted({path.relative_to(SUITE).parts[0] for path in SUITE.rglob("*.mlir")})
)
def test_filecheck(name, tmp_path):
    command = ["lit", "--verbose", "--workers=1", f"-Dscratch={tmp_path}", SUITE / name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("PASS: qopt") == (len(list((SUITE / name).rglob("*.mlir"))) or 1)
