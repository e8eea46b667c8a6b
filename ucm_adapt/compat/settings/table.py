"""Reads an engine's table, the TOML file beside this one that classes its settings."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from ucm_adapt.errors import MatrixError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Treatment(str, Enum):
    REFUSED = "refused"
    KEYED = "keyed"
    HARMLESS = "harmless"


class Key(str, Enum):
    """What the table can put a setting into."""

    NAMESPACE = "namespace"
    IMAGE = "image"


class Entry(NamedTuple):
    """What gets a class: a setting, or one value of a setting whose values the engine lists."""

    setting: str
    value: str | None = None

    def __str__(self) -> str:
        return self.setting if self.value is None else f"{self.setting}={self.value}"


@dataclass(frozen=True)
class Rule:
    treatment: Treatment
    reason: str
    by: str | None = None  # the other code that keys or refuses it; without one, the table does
    into: Key = Key.NAMESPACE


@dataclass(frozen=True)
class Table:
    rules: Mapping[Entry, Rule]
    variables: Mapping[str, str]  # of the environment, which are keyed, each with its default
    flags: Mapping[str, str]  # for the settings whose flags are not named after them
    groups: tuple[str, ...] = ()  # every setting of these is classed; if empty, of all groups
    other_groups: tuple[str, ...] = ()  # but for these

    def covers(self, group: str) -> bool:
        return group in self.groups if self.groups else group not in self.other_groups

    def flag(self, setting: str) -> str:
        return self.flags.get(setting, f"--{setting.rpartition('.')[2].replace('_', '-')}")

    def rules_of_values(self, setting: str) -> list[Rule]:
        return self._by_setting.get(setting, [])

    @functools.cached_property
    def _by_setting(self) -> dict[str, list[Rule]]:
        found: dict[str, list[Rule]] = {}
        for entry, rule in self.rules.items():
            if entry.value is not None:
                found.setdefault(entry.setting, []).append(rule)
        return found


@functools.cache
def table_of(engine: str) -> Table:
    return parse(Path(__file__).with_name(f"{engine}.toml").read_text(encoding="utf-8"))


def parse(text: str) -> Table:
    document = tomllib.loads(text)
    rules: dict[Entry, Rule] = {}
    for treatment in Treatment:
        for group in document.get(treatment.value, ()):
            into = Key(group.get("into", Key.NAMESPACE))
            rule = Rule(treatment, group["reason"], group.get("by"), into)
            for entry in _entries(group, document.get("lists", {})):
                if entry in rules:
                    raise MatrixError(f"the setting {entry} is classed twice")
                rules[entry] = rule
    return Table(
        rules,
        document.get("variables", {}),
        document.get("flags", {}),
        tuple(document.get("groups", ())),
        tuple(document.get("other_groups", ())),
    )


def _entries(group: Mapping[str, Any], lists: Mapping[str, list[str]]) -> Iterator[Entry]:
    yield from map(Entry, group.get("settings", ()))
    for setting, values in group.get("values", {}).items():
        for value in lists[values] if isinstance(values, str) else values:
            yield Entry(setting, str(value))
