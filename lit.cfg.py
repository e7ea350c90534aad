"""The FileCheck suite: `lit tests/filecheck`, or `pytest tests/test_lit.py`."""

import os
import sysconfig
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit executes this file with its configuration in scope.
root = Path(__file__).resolve().parent

config.name = "qopt"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(root)
config.test_exec_root = globals()["lit_config"].params.get("scratch", str(root / "build" / "lit"))
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
if "PYTHONPATH" in os.environ:
    config.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
config.substitutions += [
    ("%examples", f'"{root / "examples"}"'),
    # Both syntaxes must read back as the module that they were printed from.
    (
        "%roundtrip",
        'qopt-opt "%s" | qopt-opt --print-op-generic | qopt-opt | filecheck "%s"',
    ),
]
