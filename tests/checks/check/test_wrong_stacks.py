"""No stack with a fault from the field passes, and the same stack without it does."""

import pytest

from support.stacks import PEERS, SOURCES, check_compiler, check_runtime, passes
from support.wrong_stacks import COMPILERS, MODELS, RUNTIMES


@pytest.fixture(autouse=True)
def _quick_with_onnxruntime(peer_module, skip_causes):
    peer_module("onnxruntime")
    skip_causes()


def crossed(names, sources):
    """Each name with each source. A quick run takes one source for each, in turn."""
    return [
        pytest.param(name, source, marks=[pytest.mark.slow] * (source != sources[i % len(sources)]))
        for i, name in enumerate(names)
        for source in sources
    ]


@pytest.mark.parametrize(("fault", "source"), crossed(COMPILERS, SOURCES))
def test_a_wrong_compiler_does_not_pass(fault, source):
    model, rewrite, inputs = COMPILERS[fault]
    assert not passes(check_compiler(MODELS[model], rewrite, source, inputs))


@pytest.mark.parametrize(("fault", "source"), crossed(RUNTIMES, PEERS))
def test_a_wrong_runtime_does_not_pass(fault, source):
    model, runtime = RUNTIMES[fault]
    assert not passes(check_runtime(MODELS[model], runtime, source))


@pytest.mark.parametrize(("model", "source"), crossed(MODELS, SOURCES))
def test_a_right_stack_passes(model, source):
    report = check_compiler(MODELS[model], lambda model: model, source)
    assert passes(report), report
