"""The `onnx`, `torch`, `tflite` and `qint` dialects: ops, types and verifiers, but no execution."""

from contextlib import nullcontext, suppress

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func
from xdsl.ir import Operation

from ..errors import Error
from .onnx import Onnx
from .outside import OUTSIDE_OPS, load_installed_dialect
from .qint import Qint
from .tflite import Tflite
from .torch import Torch

DIALECTS = (Onnx, Torch, Tflite, Qint)
OWN_DIALECTS = (Builtin, Func, *DIALECTS)


class _OpenContext(Context):
    """Also knows the ops that are defined later. Entry points are asked once for a dialect."""

    _asked: frozenset[str] = frozenset()

    def _get_known_op(self, name: str) -> type[Operation] | None:
        if known := super()._get_known_op(name) or OUTSIDE_OPS.get(name):
            return known
        dialect, dot, _ = name.partition(".")
        if dot and dialect not in self._asked and dialect not in self.registered_dialect_names:
            self._asked |= {dialect}
            # An unknown op is no fault there, so neither is a package that does not load.
            with suppress(Error) if self.allow_unregistered else nullcontext():
                load_installed_dialect(dialect)
        return OUTSIDE_OPS.get(name)


def new_context() -> Context:
    context = _OpenContext()
    for dialect in OWN_DIALECTS:
        context.load_dialect(dialect)
    return context
