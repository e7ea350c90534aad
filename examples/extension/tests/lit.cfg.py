"""`pip install ".[test]"`, then `lit tests`."""

import os

import lit.formats

config = globals()["config"]  # lit executes this file with its configuration in scope.
config.name = "npu"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
