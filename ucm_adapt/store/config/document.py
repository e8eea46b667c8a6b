"""A YAML file or an inline mapping as one kind of tree, in which every value knows its place."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from ucm_adapt.errors import ConfigError

_MAX_DEPTH = 16


@dataclass(frozen=True)
class Node:
    """Scalars stay text, so that `true`, `"true"` and JSON's `true` are all read one way."""

    where: str
    value: str | list[Node] | dict[str, Node] | None

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")

    def describe(self) -> str:
        if isinstance(self.value, str):
            return json.dumps(self.value, ensure_ascii=False)
        if self.value is None:
            return "an empty value"
        return "a list" if isinstance(self.value, list) else "a mapping"


def from_value(value: object, where: str) -> Node:
    if isinstance(value, Mapping):
        return Node(where, {str(k): from_value(v, f"{where}.{k}") for k, v in value.items()})
    if isinstance(value, (list, tuple)):
        return Node(where, [from_value(item, f"{where}[{i}]") for i, item in enumerate(value)])
    if isinstance(value, bool):
        return Node(where, json.dumps(value))
    return Node(where, None if value is None else str(value))


def from_file(path: str | os.PathLike[str]) -> Node:
    text = _read_text(path)
    try:
        documents = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: not valid YAML: it has a control character") from None
    except RecursionError:
        raise ConfigError(f"{path}: the values are nested too deeply") from None

    roots = [_convert(node, path, node.start_mark.line, 0) for node in documents]
    roots = [root for root in roots if root.value is not None]
    if not roots:
        raise ConfigError(f"{path}:1: the file is empty; it needs at least storage_backends")
    if len(roots) > 1:
        raise roots[1].error("a second YAML document starts here; keep the settings in one")
    return roots[0]


def _syntax_error(path: object, text: str, error: yaml.MarkedYAMLError) -> ConfigError:
    """The parser's complaint, unless a character that cannot be seen is the likelier cause."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = "a tab is not allowed here" if "'\\t'" in str(error.problem) else error.problem
    if pasted := re.search("^[ -]*\u00a0|^[^#\n]*:\u00a0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.start()) + 1
        problem = "it has a no-break space, where a plain one is needed"
    return ConfigError(f"{path}:{line}: not valid YAML: {problem}")


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        place = "" if os.path.isabs(path) else f" (looked in {os.getcwd()})"
        raise ConfigError(f"{path}: cannot read the file: {error.strerror}{place}") from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: the file is not UTF-8; save it as UTF-8") from None


def _convert(node: yaml.Node, path: object, line: int, depth: int) -> Node:
    """A value in a mapping is placed on its key's line."""
    where = f"{path}:{line + 1}"
    if depth > _MAX_DEPTH:
        raise ConfigError(f"{where}: the values are nested too deeply, or an alias includes itself")
    if not node.tag.startswith("tag:yaml.org,2002:"):
        raise ConfigError(f"{where}: the YAML tag {node.tag} is not supported")
    if isinstance(node, yaml.ScalarNode):
        return Node(where, None if node.tag.endswith(":null") else node.value)
    if isinstance(node, yaml.SequenceNode):
        items = [_convert(item, path, item.start_mark.line, depth + 1) for item in node.value]
        return Node(where, items)

    merged: dict[str, Node] = {}
    entries: dict[str, Node] = {}
    for key, value in node.value:
        entry = _convert(value, path, key.start_mark.line, depth + 1)
        if not isinstance(key, yaml.ScalarNode):
            raise entry.error("a key has to be a plain name")
        if key.tag.endswith(":merge"):
            for source in entry.value if isinstance(entry.value, list) else [entry]:
                if not isinstance(source.value, dict):
                    raise entry.error(f"<< needs a mapping, not {source.describe()}")
                merged = source.value | merged
        elif key.value in entries:
            raise entry.error(f'"{key.value}" is already set at {entries[key.value].where}')
        else:
            entries[key.value] = entry
    return Node(where, merged | entries)
