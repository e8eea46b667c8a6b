"""What an examination finds: plain data, which `render` presents."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum


class Level(str, Enum):
    OK = "ok"
    WARNING = "warning"  # a server would work, but less well than it could
    PROBLEM = "problem"  # a server would not start, not hit, or not give right answers


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    subject: str  # which engine, device, copy path or directory
    text: str
    fix: str | None = None
    figures: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Topic:
    """Makes the findings about one subject. Only a good one can go without a fix."""

    name: str
    subject: str = ""

    def ok(self, text: str, **figures: object) -> Finding:
        return Finding(Level.OK, self.name, self.subject, text, None, figures)

    def warning(self, text: str, fix: str, **figures: object) -> Finding:
        return Finding(Level.WARNING, self.name, self.subject, text, fix, figures)

    def problem(self, text: str, fix: str, **figures: object) -> Finding:
        return Finding(Level.PROBLEM, self.name, self.subject, text, fix, figures)


def would_work(findings: Iterable[Finding]) -> bool:
    return all(finding.level is not Level.PROBLEM for finding in findings)
