"""Reads an engine's table, which is the TOML file in this folder that classifies its settings."""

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
    """The class of a setting."""

    REFUSED = "refused"  # The launch stops.
    KEYED = "keyed"  # Another value gives other keys.
    HARMLESS = "harmless"  # The setting does not change any KV that we cache, beyond rounding.


class Key(str, Enum):
    """The keys that the table can add a setting to."""

    NAMESPACE = "namespace"  # every block's
    IMAGE = "image"  # only each image's
    SPARSE_ATTENTION = "sparse attention"  # the namespace, with an indexer or compressed pools


class Entry(NamedTuple):
    """What a rule applies to: a setting, or one value of a setting with a fixed set of values."""

    setting: str
    value: str | None = None

    def __str__(self) -> str:
        return self.setting if self.value is None else f"{self.setting}={self.value}"


@dataclass(frozen=True)
class Rule:
    """The class that one section of the table gives to its entries, and the reason for it."""

    treatment: Treatment
    reason: str
    by: str | None = None  # The other code that keys or refuses the entry. If None, the table does.
    into: Key = Key.NAMESPACE


@dataclass(frozen=True)
class Table:
    """The contents of one engine's TOML file."""

    rules: Mapping[Entry, Rule]
    variables: Mapping[str, str]  # The environment variables that are keyed, with their defaults.
    flags: Mapping[str, str]  # The command-line flags that are not named after their settings.
    # The groups whose settings all need a class. If empty, those are all but `other_groups`.
    groups: tuple[str, ...] = ()
    other_groups: tuple[str, ...] = ()

    def covers(self, group: str) -> bool:
        """Whether every setting of the group needs a class."""
        return group in self.groups if self.groups else group not in self.other_groups

    def flag(self, setting: str) -> str:
        """Returns the command-line flag, such as `--block-size` for `CacheConfig.block_size`."""
        return self.flags.get(setting, f"--{setting.rpartition('.')[2].replace('_', '-')}")

    def rules_of_values(self, setting: str) -> list[Rule]:
        """Returns a rule for each of the setting's values that the table lists."""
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
    """Yields one section's entries. A setting's values are a list, or a name in `[lists]`."""
    yield from map(Entry, group.get("settings", ()))
    for setting, values in group.get("values", {}).items():
        for value in lists[values] if isinstance(values, str) else values:
            yield Entry(setting, str(value))
