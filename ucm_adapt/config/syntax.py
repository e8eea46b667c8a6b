"""Parses YAML with PyYAML, which also decodes the bytes.

Two things are added to PyYAML's loader: limits on a file's size and depth, and tabs wherever the
YAML and JSON specifications allow them, as in JSON that is indented with tabs.
"""

from __future__ import annotations

import re
from typing import Any

import yaml

from ucm_adapt.errors import ConfigError

MAX_DEPTH = 32
MAX_VALUES = 20_000

TOO_DEEP = f"the values are nested too deeply: the limit is {MAX_DEPTH} levels"
TOO_MANY = f"there are more values than the limit of {MAX_VALUES:,}"

# Tokens are limited too, because a directive such as %TAG takes time to parse but is not a value.
# An entry of a mapping has up to five tokens: its key, its value and their punctuation.
_MAX_TOKENS = 5 * MAX_VALUES
_BLANKS = re.compile("[ \t\ufeff]*")
# Text that is pasted from a web page can have no-break spaces in its indents or after its colons.
# YAML takes them for part of a key or a value, so its own error would name the wrong cause.
_NO_BREAK_SPACE = re.compile("^[ -]*\u00a0|^[^#\n]*:\u00a0", re.MULTILINE)


class YamlError(ConfigError):
    """The bytes are not YAML."""


def compose(data: bytes, name: str) -> list[yaml.Node]:
    """Parse the root node of each document. An alias is not expanded: it is its anchor's node."""
    try:
        return _Loader(data, name).documents()
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise YamlError(f"{name}:{line}: the file is not UTF-8; save it as UTF-8") from None


class _Loader(yaml.SafeLoader):
    """A loader that checks the limits as it goes, since PyYAML is slow on a large file."""

    def __init__(self, data: bytes, name: str) -> None:
        self._name = name
        self._depth = self._values = self._tokens = 0
        super().__init__(data)

    def documents(self) -> list[yaml.Node]:
        try:
            roots = []
            while self.check_node():
                if root := self.get_node():
                    roots.append(root)
            return roots
        except yaml.MarkedYAMLError as error:
            raise self._explain(error) from None
        except (ValueError, OverflowError):  # An example is the escape "\UFFFFFFFF".
            raise self._invalid(self.line, "an escape or a number is out of range") from None

    def check_printable(self, data: str) -> None:
        if found := self.NON_PRINTABLE.search(data):
            raise self._invalid(data.count("\n", 0, found.start()), "it has a control character")

    def fetch_more_tokens(self) -> None:
        self._tokens += 1
        if self._tokens > _MAX_TOKENS:
            raise ConfigError(f"{self._name}:{self.line + 1}: {TOO_MANY}")
        super().fetch_more_tokens()

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        if self._depth > MAX_DEPTH:
            raise ConfigError(f"{self._name}:{self.line + 1}: {TOO_DEEP}")
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        if not is_key:
            self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"{self._name}:{self.line + 1}: {TOO_MANY}")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def scan_to_next_token(self) -> None:
        """Skip tabs too. PyYAML rejects every tab, but YAML forbids only one that indents."""
        super().scan_to_next_token()
        while self.peek() in "\t\ufeff" and (blanks := _BLANKS.match(self.buffer, self.pointer)):
            could_indent = not self.flow_level and self.allow_simple_key and self.indent >= 0
            if could_indent and self.buffer[blanks.end()] not in "#\r\n\0":
                return
            self.forward(len(blanks[0]))
            super().scan_to_next_token()

    def _explain(self, error: yaml.MarkedYAMLError) -> YamlError:
        """Report PyYAML's error, or a no-break space, which is invisible and the likelier cause."""
        if pasted := _NO_BREAK_SPACE.search(self.buffer):
            line = self.buffer.count("\n", 0, pasted.start())
            return self._invalid(line, "it has a no-break space, where a plain one is needed")
        problem = str(error.problem)
        problem = "a tab is not allowed here" if "'\\t'" in problem else problem[:200]
        return self._invalid(error.problem_mark.line if error.problem_mark else 0, problem)

    def _invalid(self, line: int, problem: str) -> YamlError:
        return YamlError(f"{self._name}:{line + 1}: not valid YAML: {problem}")
