"""What a search through another compiler's dumps found."""

from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

from ...text import first_few, grouped, printable


@dataclass
class DumpSearch:
    count: int
    judged: int = 0
    skipped: list[tuple[str, str]] = field(default_factory=list[tuple[str, str]])
    """The pass before each dump that could not be judged, with the reason."""
    suspects: list[str] = field(default_factory=list[str])
    """The passes from the last right dump to the first wrong one, if there is one."""
    through: str | None = None
    """The pass of the last right dump, if later ones are beyond qopt."""
    is_incomplete: bool = False
    """Whether some of those later ones are of a level that qopt should run."""
    before: str = ""
    after: str = ""
    """The first wrong layer's IR in the last right dump, and in the first wrong one."""

    @property
    def peer_pass(self) -> str | None:
        return self.suspects[0] if len(self.suspects) == 1 else None

    def to_json(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "judged": self.judged,
            "skipped": [{"pass": name, "reason": reason} for name, reason in self.skipped],
            "suspects": self.suspects,
            "through": self.through,
            "ir_before": self.before or None,
            "ir_after": self.after or None,
        }

    def notes(self) -> list[str]:
        by_reason = grouped((printable(reason, 160), name) for name, reason in self.skipped)
        lines = [f"dumps: {self.judged} of {self.count} judged"]
        return lines + [
            f"  cannot judge the dump after {first_few([*dict.fromkeys(names)], 4)}: {reason}"
            for reason, names in list(by_reason.items())[:8]
        ]

    def blame(self) -> list[str]:
        if len(self.suspects) > 1:
            return [f"first wrong pass: one of {', '.join(self.suspects)}"]
        return [f"first wrong pass: {name}" for name in self.suspects]

    def excerpts(self) -> str:
        shown = {"before": self.before, "after": self.after}
        return "\n\n".join(
            f"the layer {title}:\n{indent(text, '  ')}" for title, text in shown.items() if text
        )
