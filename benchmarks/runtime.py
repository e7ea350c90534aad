"""onnxruntime without its telemetry, for scripts that load it before qopt."""

import os
from importlib import import_module

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = import_module("onnxruntime")
