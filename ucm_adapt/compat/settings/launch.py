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
    """One of the engine's settings, with the value that it has in a launch."""

    name: str  # As the table spells it, such as "CacheConfig.cache_dtype".
    group: str  # vLLM's config class, or SGLang's group of arguments.
    value: Any
    is_default: bool


@dataclass
class Outcome:
    """What the table does with one launch. Rules that have a `by` are left to other code."""

    refused: list[str] = field(default_factory=list)  # Each is as typed on a command line.
    keyed: dict[Key, dict[str, Any]] = field(default_factory=lambda: {key: {} for key in Key})
    # The settings that the table does not know. To be safe, they are keyed in the namespace too.
    unclassed: list[str] = field(default_factory=list)

    def warn(self) -> None:
        if self.unclassed:
            logger.warning(
                "this ucm-adapt does not know the engine's %s, so it shares blocks only with "
                "servers that have the same: upgrade ucm-adapt",
                " or ".join(self.unclassed),
            )


def defaults_of(record: Callable[..., object]) -> dict[str, Any]:
    """Returns the default of each field of a config class.

    They are read from its signature, because the engines define such classes with three different
    libraries.
    """
    return {name: each.default for name, each in inspect.signature(record).parameters.items()}


def is_default(value: Any, default: Any) -> bool:
    """Whether a setting has its default value.

    A signature does not show what a default factory makes. That is nearly always an empty
    collection, so such a setting counts as being at its default if it is empty.
    """
    is_plain = default is None or isinstance(default, (str, int, float, tuple, Enum))
    return bool(value == default) if is_plain else not value


def settings_of_dataclasses(records: Mapping[str, Any]) -> Iterator[Setting]:
    """Yields each field as a setting. `records` maps a group to its dataclass, or to None."""
    for group, record in records.items():
        if record is None:
            continue
        defaults = defaults_of(type(record))
        for each in dataclasses.fields(record):
            if each.init:  # The engine derives the other fields from these.
                value = getattr(record, each.name)
                is_unchanged = is_default(value, defaults.get(each.name, each.default))
                yield Setting(f"{group}.{each.name}", group, value, is_unchanged)


def judge(engine: str, settings: Iterable[Setting]) -> Outcome:
    """Applies the engine's table to a launch's settings, and to this process's environment."""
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
    """Yields the entries of the table that a setting has to be looked up under.

    If the table classifies the setting's values, those are the values in use, even default ones.
    Otherwise it is the setting as a whole, unless that is at its default.
    """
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
    """Handles a setting or a value that the table lacks, as in a release newer than the table."""
    others = table.rules_of_values(entry.setting)
    accepted = [rule for rule in others if rule.treatment is not Treatment.REFUSED]
    if any(rule.treatment is Treatment.REFUSED and not rule.by for rule in others):
        # Some known values of this setting make KV that a load cannot restore. The new value may
        # be like them, and then keying it would not help.
        outcome.refused.append(_as_typed(table, entry))
    elif accepted and all(rule.treatment is Treatment.KEYED and rule.by for rule in accepted):
        return  # The code that keys the known values will key this one too.
    elif others or table.covers(setting.group):
        outcome.unclassed.append(f"setting {entry}")
        # The value is hashed because the manifest is public, and the value could be a password.
        hashed = hashlib.sha256(ascii(setting.value).encode()).hexdigest()
        outcome.keyed[Key.NAMESPACE][entry.setting] = entry.value or hashed


def _as_typed(table: Table, entry: Entry) -> str:
    return " ".join(filter(None, [table.flag(entry.setting), entry.value]))
