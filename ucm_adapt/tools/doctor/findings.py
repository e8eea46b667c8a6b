"""What the diagnostics find, as plain data. `render` turns it into text or JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum


class Level(str, Enum):
    """How serious a finding is."""

    OK = "ok"
    # A server would work, but not as well as it could.
    WARNING = "warning"
    # A server would not start, would get no hits, or would give wrong answers.
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    """One observation, with its fix. The field names are the keys of the JSON output."""

    level: Level
    topic: str
    # The engine, device, copy path or directory that the finding is about, or "".
    subject: str
    text: str
    fix: str | None = None
    # The values that `text` mentions, for scripts.
    figures: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Topic:
    """Creates the findings about one subject, and requires a fix for every warning and problem."""

    name: str
    subject: str = ""

    def ok(self, text: str, **figures: object) -> Finding:
        return Finding(Level.OK, self.name, self.subject, text, None, figures)

    def warning(self, text: str, fix: str, **figures: object) -> Finding:
        return Finding(Level.WARNING, self.name, self.subject, text, fix, figures)

    def problem(self, text: str, fix: str, **figures: object) -> Finding:
        return Finding(Level.PROBLEM, self.name, self.subject, text, fix, figures)


def would_work(findings: Iterable[Finding]) -> bool:
    """Returns whether there is no problem among the findings. Warnings do not count."""
    return all(finding.level is not Level.PROBLEM for finding in findings)
