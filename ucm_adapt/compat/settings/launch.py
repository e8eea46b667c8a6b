"""Applies an engine's table to the settings of one launch."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from ucm_adapt.compat.settings.table import Entry, Key, Rule, Table, Treatment, table_of
from ucm_adapt.log import logger

_OFF = ("", "0", "false")


class Setting(NamedTuple):
    name: str
    group: str
    value: Any
    is_default: bool


@dataclass
class Outcome:
    """What the table itself does with a launch. Other code covers the rules that say `by`."""

    refused: list[str] = field(default_factory=list)  # each as it is typed on a command line
    keyed: dict[Key, dict[str, Any]] = field(default_factory=lambda: {key: {} for key in Key})
    unclassed: list[str] = field(default_factory=list)  # these are in the namespace

    def warn(self) -> None:
        if self.unclassed:
            logger.warning(
                "this ucm-adapt does not know the engine's %s, so it shares blocks only with "
                "servers that have the same: upgrade ucm-adapt",
                " or ".join(self.unclassed),
            )


def defaults_of(record: Callable[..., object]) -> dict[str, Any]:
    """By its signature, since the engines' records are of three different libraries."""
    return {name: each.default for name, each in inspect.signature(record).parameters.items()}


def is_default(value: Any, default: Any) -> bool:
    """A signature does not show what a default factory makes, which is nearly always empty."""
    is_plain = default is None or isinstance(default, (str, int, float, tuple, Enum))
    return bool(value == default) if is_plain else not value


def settings_of_dataclasses(records: Mapping[str, Any]) -> Iterator[Setting]:
    """`records` has a dataclass for each group, or None if the launch has no use for it."""
    for group, record in records.items():
        if record is None:
            continue
        defaults = defaults_of(type(record))
        for each in dataclasses.fields(record):
            if each.init:  # the engine derives the others from these
                value = getattr(record, each.name)
                is_unchanged = is_default(value, defaults.get(each.name, each.default))
                yield Setting(f"{group}.{each.name}", group, value, is_unchanged)


def judge(engine: str, settings: Iterable[Setting]) -> Outcome:
    table, outcome = table_of(engine), Outcome()
    for setting in settings:
        for entry in _entries_in_use(table, setting):
            rule = table.rules.get(entry)
            if rule is None:
                _judge_unclassed(table, setting, entry, outcome)
            elif rule.by is None:
                _apply(rule, table, setting, entry, outcome)
    for name, default in table.variables.items():
        if (value := os.environ.get(name, "").lower()) not in (*_OFF, default):
            outcome.keyed[Key.NAMESPACE][name] = "1" if value == "true" else os.environ[name]
    return outcome


def _entries_in_use(table: Table, setting: Setting) -> Iterator[Entry]:
    if Entry(setting.name) not in table.rules and table.rules_of_values(setting.name):
        is_several = isinstance(setting.value, (list, tuple, set, frozenset))
        for value in setting.value if is_several else [setting.value]:
            if value is not None:
                yield Entry(setting.name, value.name if isinstance(value, Enum) else str(value))
    elif not setting.is_default:
        yield Entry(setting.name)


def _apply(rule: Rule, table: Table, setting: Setting, entry: Entry, outcome: Outcome) -> None:
    if rule.treatment is Treatment.REFUSED:
        outcome.refused.append(_as_typed(table, entry))
    elif rule.treatment is Treatment.KEYED:
        outcome.keyed[rule.into][entry.setting] = entry.value or setting.value


def _judge_unclassed(table: Table, setting: Setting, entry: Entry, outcome: Outcome) -> None:
    others = table.rules_of_values(entry.setting)
    accepted = [rule for rule in others if rule.treatment is not Treatment.REFUSED]
    if any(rule.treatment is Treatment.REFUSED and not rule.by for rule in others):
        # Some of its values make KV that a load cannot restore, and no key would help with those.
        outcome.refused.append(_as_typed(table, entry))
    elif accepted and all(rule.treatment is Treatment.KEYED and rule.by for rule in accepted):
        return  # the code that keys the known values keys this one too
    elif others or table.covers(setting.group):
        outcome.unclassed.append(f"setting {entry}")
        # The manifest is public, and for all we know this value is a password.
        hidden = hashlib.sha256(ascii(setting.value).encode()).hexdigest()
        outcome.keyed[Key.NAMESPACE][entry.setting] = entry.value or hidden


def _as_typed(table: Table, entry: Entry) -> str:
    return " ".join(filter(None, [table.flag(entry.setting), entry.value]))
