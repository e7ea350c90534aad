"""A planted fault is wrong at its own layer, and an unchanged model raises no alarm.

This is a seeded subset. benchmarks/mutants.py plants every kind at every node.
"""

import random

import pytest

from support.effort import THOROUGH
from support.mutants import (
    ROUTES,
    Mutant,
    blamed,
    check,
    is_beyond_bound,
    mutants,
    own_layer,
    raises_alarm,
)
from support.planting import KINDS
from support.small_models import MODELS

# A command starts a process for each run, so it gets fewer faults than a file does.
COMMANDS = [
    ("cnn", "wrong_padding"),
    ("static", "dropped_softmax"),
    ("dynamic", "wrong_scale"),
    ("4bit", "not_a_number"),
]


@pytest.fixture(autouse=True)
def _needs_onnxruntime(peer_module):
    peer_module("onnxruntime")
    peer_module("onnx_ir")  # For its 4-bit quantizer.


def chosen(model, kind):
    """A seeded mutant that the checker must find, if the model has a place for one."""
    found = mutants(model, kind)
    random.Random(f"{model} {kind}").shuffle(found)
    return next(filter(is_beyond_bound, found), None)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("model", MODELS)
def test_an_unchanged_model_raises_no_alarm(model, route):
    assert not raises_alarm(check(Mutant(model), route))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("verdicts_only")
def test_a_fault_in_a_file_is_wrong_at_its_own_layer(kind, skip_causes):
    found = [mutant for model in MODELS if (mutant := chosen(model, kind))]
    assert found
    rng, got = random.Random(kind), {}
    rng.shuffle(found)
    routes = rng.sample(["file", "scrambled"], 2) * 2
    if not THOROUGH:
        del found[1:]
    for mutant, route in zip(found, routes, strict=False):
        got[mutant, route] = blamed(check(mutant, route))
        skip_causes()  # One search for each kind of fault.
    assert got == {(mutant, route): own_layer(mutant)[0] for mutant, route in got}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "kind"), COMMANDS)
def test_a_fault_in_a_command_is_wrong_at_its_own_layer(model, kind):
    mutant = chosen(model, kind)
    assert blamed(check(mutant, "command")) == own_layer(mutant)[0], mutant
