"""Turns a YAML or JSON file, or an inline mapping, into a tree of `Node`s.

The rest of the package reads only this tree, so a setting means the same wherever it was written,
and every error can say where the value came from.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

import yaml

from ucm_adapt import inputs
from ucm_adapt.config import syntax
from ucm_adapt.errors import ConfigError
from ucm_adapt.log import printable

_MAX_SHOWN_LENGTH = 200


@dataclass(frozen=True)
class Node:
    """A value of the configuration, and where the user wrote it.

    A scalar stays text until its key's parser reads it. So `true` and `"true"` mean the same, and
    `cache_namespace: 010` does not turn into the number 8.
    """

    where: str  # "ucm.yaml:5" in a file, or "kv_connector_extra_config.timeout_ms" inline.
    value: str | list[Node] | dict[str, Node] | None

    def error(self, problem: str) -> ConfigError:
        return _error(self.where, problem)

    def describe(self) -> str:
        """The value as an error message shows it."""
        if isinstance(self.value, str):
            return json.dumps(shorten(self.value), ensure_ascii=False)
        if self.value is None:
            return "an empty value"
        return "a list" if isinstance(self.value, list) else "a mapping"


def shorten(text: str) -> str:
    """Cut a user's text down to what a message should repeat."""
    return text if len(text) <= _MAX_SHOWN_LENGTH else f"{text[:_MAX_SHOWN_LENGTH]}..."


def from_value(value: object, where: str) -> Node:
    """Build the tree of a Python value, which errors will call `where`."""
    return _Builder().from_value(value, where, 0)


def from_file(path: str | os.PathLike[str]) -> Node:
    name = os.fspath(path)
    try:
        return from_bytes(inputs.read_settings(path), name)
    except OSError as error:
        if scheme := inputs.url_scheme(name):
            raise _error(f"{scheme}://...", "expected a file's path, not a URL") from None
        hint = ""
        if isinstance(error, FileNotFoundError) and not os.path.isabs(path):
            hint = f" (looked in {os.getcwd()})"
        raise _error(shorten(name), f"cannot read the file: {error.strerror}{hint}") from None


def from_bytes(data: bytes, name: str) -> Node:
    """Parse YAML or JSON. The `yaml` and `json` libraries each work out the encoding."""
    try:
        documents = syntax.compose(data, name)
    except syntax.YamlError as not_yaml:
        # The YAML parser goes first even for JSON, because it gives line numbers. But some valid
        # JSON is not YAML, such as a key whose colon is on the next line.
        try:
            return from_value(json.loads(data, object_pairs_hook=_dict_of_unique_keys), name)
        except (ValueError, RecursionError):
            raise not_yaml from None

    builder = _Builder()
    roots = [builder.from_yaml(node, name, node.start_mark.line, 0) for node in documents]
    roots = [root for root in roots if root.value is not None]
    if not roots:
        raise _error(f"{name}:1", "the file is empty; it needs at least storage_backends")
    if len(roots) > 1:
        raise roots[1].error("a second YAML document starts here; keep the settings in one")
    return roots[0]


def _dict_of_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return entries


def _error(where: str, problem: str) -> ConfigError:
    """Escape control characters here, because an engine logs our errors without escaping them."""
    return ConfigError(printable(f"{where}: {problem}"))


class _Builder:
    """Builds one tree, and stops at the limits on its depth, values and text.

    A small file can pass the parser's limits and still be huge, because of YAML's aliases: nine
    levels of nine aliases each expand to 9**9 values.
    """

    def __init__(self) -> None:
        self._values = self._characters = 0

    def from_value(self, value: object, where: str, depth: int) -> Node:
        self._count(where, depth)
        if isinstance(value, Mapping):
            entries = {}
            for key, item in value.items():
                name = self._text(key, where)
                entries[name] = self.from_value(item, f"{where}.{shorten(name)}", depth + 1)
            return Node(where, entries)
        if isinstance(value, (list, tuple)):
            items = [self.from_value(v, f"{where}[{i}]", depth + 1) for i, v in enumerate(value)]
            return Node(where, items)
        if isinstance(value, bool):
            return Node(where, json.dumps(value))
        return Node(where, None if value is None else self._text(value, where))

    def from_yaml(self, node: yaml.Node, name: str, line: int, depth: int) -> Node:
        """Convert a node of the file `name`. `line` counts from 0, and is the key's if any."""
        where = f"{name}:{line + 1}"
        self._count(where, depth)
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise _error(where, f"the YAML tag {shorten(node.tag)} is not supported")
        if isinstance(node, yaml.ScalarNode):
            return Node(
                where, None if node.tag.endswith(":null") else self._text(node.value, where)
            )
        if isinstance(node, yaml.SequenceNode):
            items = [self.from_yaml(v, name, v.start_mark.line, depth + 1) for v in node.value]
            return Node(where, items)

        merged: dict[str, Node] = {}  # The entries from "<<", which the mapping's own override.
        entries: dict[str, Node] = {}
        for key, value in node.value:
            entry = self.from_yaml(value, name, key.start_mark.line, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise entry.error("a key has to be a plain name")
            if key.tag.endswith(":merge"):
                _merge(entry, merged)
            elif (text := self._text(key.value, entry.where)) in entries:
                raise entry.error(f'"{shorten(text)}" is already set at {entries[text].where}')
            else:
                entries[text] = entry
        return Node(where, merged | entries)

    def _count(self, where: str, depth: int) -> None:
        if depth > syntax.MAX_DEPTH:
            raise _error(where, f"{syntax.TOO_DEEP}; or an alias includes itself")
        self._values += 1
        if self._values > syntax.MAX_VALUES:
            raise _error(where, f"{syntax.TOO_MANY}, counting all that each alias stands for")

    def _text(self, value: object, where: str) -> str:
        try:
            text = str(value)
        except ValueError:
            raise _error(where, "the number has too many digits") from None
        self._characters += len(text)
        if self._characters > inputs.MAX_SETTINGS_BYTES:
            limit = f"the limit of {inputs.MAX_SETTINGS_BYTES >> 20} MiB"
            raise _error(where, f"there is more text than {limit}, counting each alias's")
        # JSON escapes a character above U+FFFF, such as an emoji, as a pair of surrogates. PyYAML
        # leaves them as two characters, and this round trip joins them.
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def _merge(entry: Node, merged: dict[str, Node]) -> None:
    """Apply YAML's merge key `<<`. If several merged mappings have a key, the first one wins."""
    for source in entry.value if isinstance(entry.value, list) else [entry]:
        if not isinstance(source.value, dict):
            raise entry.error(f"<< needs a mapping, not {source.describe()}")
        for key, value in source.value.items():
            merged.setdefault(key, value)
