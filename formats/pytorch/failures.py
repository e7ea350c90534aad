"""PyTorch's exceptions, as qopt's."""

import io
import logging
import warnings
from collections.abc import Generator
from contextlib import contextmanager, redirect_stderr

from ...errors import Error
from ...text import printable


class Stop(Exception):
    """Leaves a reader whose problems are noted already."""


@contextmanager
def pytorch_errors(what: str) -> Generator[None]:
    """A model's own code can raise anything. Its deprecation and tracing warnings are dropped."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Error, Stop, MemoryError):
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        # A TorchScript error starts with a traceback, and ends with its cause.
        cause = lines[-1] if "TorchScript" in lines[0] else lines[0]
        raise Error(f"{what}: {printable(cause.split(' This could be because')[0], 300)}") from None


@contextmanager
def quietly(what: str) -> Generator[None]:
    """As `pytorch_errors`. Before it raises, PyTorch logs tracebacks and prints the graph."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with pytorch_errors(what), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
