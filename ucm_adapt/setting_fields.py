"""Declares a user's setting as a field of a dataclass.

A field that is made by `setting` is the only declaration that a setting needs. Its name is the
key, and `ucm_adapt.config.schema` derives the key's parser from its type and its `SettingSpec`.
"Adding a setting" in docs/configuration.md has an example.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

_METADATA_KEY = "setting"


class Pattern(NamedTuple):
    """The form that a text must have."""

    regex: str
    description: str  # Completes the error message "KEY must be ...".


class SettingSpec(NamedTuple):
    """The values that a setting accepts, and where it has an effect."""

    minimum: float = 0
    maximum: float | None = None  # None leaves the parser's own, which is generous.
    choices: tuple[str, ...] = ()
    pattern: Pattern | None = None
    # The setting has an effect only in a pipeline with one of these stages, if any are listed.
    stages: tuple[str, ...] = ()
    # Whether an empty value means the default. Otherwise an empty value is an error.
    may_be_empty: bool = False


def setting(
    default: object = dataclasses.MISSING,
    *,
    minimum: float = 0,
    maximum: float | None = None,
    choices: tuple[str, ...] = (),
    pattern: Pattern | None = None,
    stages: tuple[str, ...] = (),
    may_be_empty: bool = False,
) -> Any:
    """A dataclass field that users can set. The keywords are those of `SettingSpec`."""
    spec = SettingSpec(minimum, maximum, choices, pattern, stages, may_be_empty)
    return dataclasses.field(default=default, metadata={_METADATA_KEY: spec})


def setting_specs(config_class: type[Any]) -> dict[str, SettingSpec]:
    """The settings among the fields of a dataclass, by key, in the order of their declaration."""
    return {
        field.name: field.metadata[_METADATA_KEY]
        for field in dataclasses.fields(config_class)
        if _METADATA_KEY in field.metadata
    }
