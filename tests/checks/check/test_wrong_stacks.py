"""No stack with a fault from the field passes, and the same stack without it does."""

import pytest

from support.stacks import PEERS, SOURCES, check_compiler, check_runtime, passes
from support.wrong_stacks import COMPILERS, MODELS, RUNTIMES

# A dequantized operand may be off by its last bit, which hides which way these ties should go.
AT_TIES = ("the last of equal classes", "halves rounded up")


@pytest.fixture(autouse=True)
def _quick_with_onnxruntime(peer_module, skip_causes):
    peer_module("onnxruntime")
    skip_causes()


def crossed(names, sources):
    """Each name with each source. A quick run has only the cheapest."""
    return [
        pytest.param(name, source, marks=[] if source == "watched" else [pytest.mark.slow])
        for name in names
        for source in sources
    ]


@pytest.mark.parametrize(("fault", "source"), crossed(COMPILERS, SOURCES))
def test_a_wrong_compiler_does_not_pass(fault, source):
    model, rewrite, inputs = COMPILERS[fault]
    report = check_compiler(MODELS[model], rewrite, source, inputs)
    assert not passes(report), report
    assert report.verdict == "wrong" or source == "target" or fault in AT_TIES, report


@pytest.mark.parametrize(("fault", "source"), crossed(RUNTIMES, PEERS))
def test_a_wrong_runtime_does_not_pass(fault, source):
    model, runtime = RUNTIMES[fault]
    report = check_runtime(MODELS[model], runtime, source)
    assert report.verdict == "wrong", report


@pytest.mark.parametrize(("model", "source"), crossed(MODELS, SOURCES))
def test_a_right_stack_passes(model, source):
    report = check_compiler(MODELS[model], lambda model: model, source)
    assert passes(report), report
