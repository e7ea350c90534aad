"""Targets: whose arithmetic a lowering reproduces."""

from dataclasses import dataclass

from ..errors import Error


@dataclass(frozen=True)
class Target:
    name: str


TARGETS = {"integer": Target("integer")}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise Error(f"unknown target '{name}'; choose from {', '.join(TARGETS)}")
    return TARGETS[name]
