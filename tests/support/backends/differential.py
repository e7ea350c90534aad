"""A target against its real back end, on cases that are drawn from its table."""

import platform
from functools import cache
from typing import NamedTuple

import numpy as np

import qopt
from qopt.numerics.targets import TARGETS, find_target
from qopt.passes.lowering.compared import TABLES, form_of, quantized_ops
from qopt.passes.pipelines import lowering_passes, run_pass

from . import BACK_ENDS, ort
from .cases import Case, Refused, Tensor, run_lowered
from .drawn import Drawer

DRAWN = ("onnxruntime-default", "fbgemm", "qnnpack", "tosa", "tosa-double")
ON_ARM = platform.machine().lower() in ("aarch64", "arm64")


def saturates(back_end):
    """Whether `[255, 255] . [127, 127]` falls short on this processor."""
    x = Tensor(np.full((1, 2), 255, np.uint8), np.array(1, np.float32))
    w = x._replace(values=np.full((1, 2), 127, np.int8))
    y = Tensor(np.empty((1, 1), np.uint8), np.array(512, np.float32))
    bias = np.zeros(1, np.float32 if back_end.package == "torch" else np.int32)
    (codes,) = back_end.run_all([Case("matmul", [x], y, w, bias)])
    return {127: False, 64: True}[codes.item()]


@cache
def host_target(name):
    """The target that describes what the back end does on this processor."""
    if ON_ARM and (arm := name.removesuffix("-default") + "-arm") in TARGETS:
        return arm
    if name == "onnxruntime-default":
        return "onnxruntime-avx2" if saturates(BACK_ENDS[name]) else "onnxruntime"
    if name != "fbgemm":
        return name
    import torch

    pool = "fbgemm" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "fbgemm-avx2"
    return qopt.Target.like("fbgemm-avx2" if saturates(BACK_ENDS[name]) else "fbgemm", pool=pool)


def table_of(target):
    return TABLES[find_target(target).base]


class Outcome(NamedTuple):
    verdict: str
    """`equal`, `marked` or `refused`. Or a fault: `differs`, or `not refused`."""
    form: object
    detail: str = ""

    @property
    def is_fault(self):
        return self.verdict in ("differs", "not refused")

    def __str__(self):
        form = self.form and (sorted(self.form.codes), self.form.weights, sorted(self.form.options))
        return f"{self.verdict}: {form}: {self.detail[:300]}"


def module_of(case, back_end):
    if case.window.get("reciprocal"):  # ONNX cannot state it.
        return case.module()
    return qopt.load(ort.model(case, inner=back_end.package == "onnxruntime"))


def _form(module, row, target):
    module = module.clone()
    for step in lowering_passes(target)[:4]:
        run_pass(step, module)
    forms = map(form_of, quantized_ops(module))
    return next((form for form in forms if form.name == row.name), None)


def _real_results(back_end, cases):
    """For each case its result, or the error. One call runs them all, unless one of them fails."""
    try:
        return back_end.run_all(cases) if cases else []
    except Refused as error:
        if len(cases) == 1:
            return [error]
    return [_real_results(back_end, [case])[0] for case in cases]


def _judge(form, case, y, expected):
    if isinstance(expected, Refused):
        return Outcome("not refused", form, str(expected))
    if (y.dtype, y.shape) != (expected.dtype, expected.shape):
        return Outcome("differs", form, f"{y.dtype}{y.shape} for {expected.dtype}{expected.shape}")
    wrong = np.count_nonzero(y != expected)
    detail = f"{wrong} of {y.size}, multipliers to {form and form.multipliers.max()}"
    return Outcome(
        "differs" if wrong else "equal", form, f"{detail}, {case.qdq=}, {case.clamp} {case.window}"
    )


def compare(back_end, target, row, seeds):
    """An outcome for each seed."""
    outcomes, vouched = {}, {}
    for seed in seeds:
        case = Drawer(row, seed, back_end.package).case()
        form = _form(module := module_of(case, back_end), row, target)
        try:
            y, doubts = run_lowered(case, target, module)
        except qopt.Error as error:
            outcomes[seed] = Outcome("refused", form, str(error))
            continue
        if doubts:
            outcomes[seed] = Outcome("marked", form, doubts[0])
        else:
            vouched[seed] = form, case, y
    results = _real_results(back_end, [case for _, case, _ in vouched.values()])
    outcomes |= {seed: _judge(*vouched[seed], y) for seed, y in zip(vouched, results, strict=True)}
    return [outcomes[seed] for seed in seeds]
