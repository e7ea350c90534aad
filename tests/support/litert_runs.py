"""One drawn `.tflite` file on a runtime and under its target."""

import faulthandler
import math
import multiprocessing
import os
import signal
import warnings
from contextlib import suppress
from functools import lru_cache
from importlib import import_module

import numpy as np

import qopt
from qopt.dialects.program import entry, input_ports
from qopt.formats.tflite.file import read_subgraph
from qopt.formats.tflite.weighted import PRODUCTS
from qopt.passes.list_float_ops import unverified_ops

from .tflite import load, run_litert

TARGETS = ("tflite", "tflite-micro", "xnnpack")
_SECONDS = 10
_load = lru_cache(1)(load)


def _run_micro(data, inputs, count):
    runtime = import_module("tflite_micro").runtime.Interpreter.from_bytes(data, arena_size=2**22)
    for index, values in enumerate(inputs):
        runtime.set_input(values, index)
    runtime.invoke()
    return [runtime.get_output(index) for index in range(count)]


def _serve(files, target, pipe):
    faulthandler.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for drawn in files:
        signal.alarm(_SECONDS)
        outputs = None
        with suppress(RuntimeError, ValueError):
            if target == "tflite-micro":
                outputs = _run_micro(drawn.data, drawn.inputs, drawn.results)
            else:
                resolver = "BUILTIN_REF" if target == "tflite" else "AUTO"
                outputs = run_litert(drawn.data, drawn.inputs, resolver)
        pipe.send(outputs)


def run_runtime(files, target):
    """Each file's outputs, or `None` if it is refused, which many kernels do by aborting."""
    if target == "tflite-micro":
        import_module("tflite_micro")
    answers, context = [], multiprocessing.get_context("fork")
    while (start := len(answers)) < len(files):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(files[start:], target, writer))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()
        writer.close()
        with reader, suppress(EOFError):
            while True:
                answers.append(reader.recv())
        child.join()
        answers += [None] * (len(answers) < len(files))
    return answers


def run_lowered(module, drawn):
    names = [port.name for port in input_ports(entry(module))]
    outputs = qopt.Interpreter(module, "numpy").run(dict(zip(names, drawn.inputs, strict=True)))
    return list(outputs.values())


def _largest_term(drawn):
    (op,) = read_subgraph(drawn.data).operators
    factors = [*drawn.inputs, *(x.data for x in op.inputs if x and x.data is not None)]
    peaks = sorted(float(np.abs(x).max()) for x in factors if x.dtype.kind == "f")
    return math.prod(peaks[-2:])


def difference(drawn, ours, theirs):
    """In words, or "". Floats may differ by rounding, also that of terms which cancel."""
    if drawn.kind == "TFLite_Detection_PostProcess":  # The other rows are left unset.
        rows = int(theirs[3][0])
        ours, theirs = ([*(x[:, :rows] for x in y[:3]), y[3]] for y in (ours, theirs))
    for got, wanted in zip(ours, theirs, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"{got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
        is_same = got == wanted
        if got.dtype.kind == "f":
            share = max(2**-17, 2 * float(np.finfo(got.dtype).eps))
            peak = float(np.abs(wanted[np.abs(wanted) < 2.0**100]).max(initial=0))
            if drawn.kind in PRODUCTS:  # An activation hides how large the terms were.
                peak = max(peak, _largest_term(drawn) / 16)
            is_same = np.isclose(got, wanted, share, share * max(peak, 0.1), equal_nan=True)
        if not is_same.all():
            first = np.argmin(is_same)
            share = f"{is_same.size - is_same.sum()} of {is_same.size}"
            return f"{share} differ, first {got.flat[first]} for {wanted.flat[first]}"
    return ""


def compare(drawn, theirs, target):
    """One of "refused", "unread", "marked", "same" and "differs", and the detail."""
    if theirs is None:
        return "refused", ""
    try:
        module = qopt.lower(_load(drawn.data), target)
        if marks := unverified_ops(module):
            return "marked", marks[0][1]
        ours = run_lowered(module, drawn)
    except qopt.Error as error:
        return "unread", str(error)
    if detail := difference(drawn, ours, theirs):  # An earlier file may have damaged the process.
        (theirs,) = run_runtime([drawn], target)
        detail = difference(drawn, ours, theirs) if theirs else detail
    return "differs" if detail else "same", detail
