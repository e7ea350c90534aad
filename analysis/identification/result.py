"""What identification found, and the target file that says it."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from ...numerics.targets import TARGETS, Target

Status: TypeAlias = Literal["identified", "no known formula", "refused", "not probed"]


@dataclass(frozen=True)
class Outcome:
    """For one family of ops."""

    family: str
    status: Status
    formula: str | None = None
    """Its choices as a target file spells them, if it is identified."""
    detail: str = ""


@dataclass(frozen=True)
class Identification:
    families: list[Outcome]
    target: Target | None = None
    """It gave the peer's bits on fresh probes, in each family that is identified."""
    base: str = "integer"
    """The nearest built-in target."""

    @property
    def changes(self) -> dict[str, object]:
        """The choices in which the target departs from its base."""
        base = asdict(TARGETS[self.base])
        found = asdict(self.target) if self.target else base
        return {k: v for k, v in found.items() if v != base[k] and k != "name"}

    @property
    def built_in(self) -> str | None:
        """The base, if the target departs from it only by marking more ops."""
        agrees = all(v == "unknown" or k == "activations" for k, v in self.changes.items())
        return self.base if self.target and agrees else None

    @property
    def summary(self) -> str:
        gaps = [
            f"{status}: {', '.join(names)}"
            for status in ("no known formula", "refused", "not probed")
            if (names := [found.family for found in self.families if found.status == status])
        ]
        if not self.target:
            return "; ".join(["no target reproduces it", *gaps])
        name = self.built_in or f"{self.base} with {spelled(self.changes)}"
        only = f" on {self.target.activations} codes" * ("activations" in self.changes)
        scope = ", but only in the ops that were identified" * bool(gaps)
        return "; ".join([f"{name} reproduces it bit for bit{only}{scope}", *gaps])

    @property
    def toml(self) -> str | None:
        if not self.target:
            return None
        gaps = [f"# {f.family}: {f.status}" for f in self.families if f.status != "identified"]
        choices = {"version": 2, "base": self.base} | self.changes
        head = "# Identified from probes on 8-bit codes. What they do not reach is as in the base."
        return "\n".join([head, *gaps, spelled(choices, "\n"), ""])


def spelled(choices: dict[str, object], separator: str = ", ") -> str:
    values = (json.dumps(v) if isinstance(v, str | bool) else v for v in choices.values())
    return separator.join(f"{k} = {v}" for k, v in zip(choices, values, strict=True))
