"""The `onnx`, `torch` and `qint` dialects: ops, types and verifiers, but no execution."""

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func

from .onnx import Onnx
from .qint import Qint
from .torch import Torch

DIALECTS = (Onnx, Torch, Qint)


def new_context() -> Context:
    context = Context()
    for dialect in (Builtin, Func, *DIALECTS):
        context.load_dialect(dialect)
    return context
