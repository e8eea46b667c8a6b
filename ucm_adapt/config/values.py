"""The parsers for the kinds of value that a setting can have.

A parser takes a `Node` and returns its value. For a bad value it raises `ValueError` with a
description of what it expected, which completes the message "KEY must be ...".
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Sequence

from ucm_adapt.config import paths
from ucm_adapt.config.document import Node
from ucm_adapt.setting_fields import SettingSpec
from ucm_adapt.sizes import GIB, MIB, parse_size

Parser = Callable[[Node], object]

_MAX_INTEGER = 2**31 - 1
_MAX_NUMBER = 1e9
_MAX_PATH_BYTES = 4095  # Linux's PATH_MAX, less the final NUL.
_MAX_ADDRESS_LENGTH = 4096
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def parser_for(key: str, value_type: object, spec: SettingSpec) -> Parser:
    """Choose the parser for a setting that a dataclass declares with `setting`.

    The field's type decides, except that a key which ends in `_gb` or `_mb` takes a size, and a key
    which ends in `_directory` takes a path.
    """
    if spec.choices:
        return one_of(*spec.choices)
    if spec.pattern:
        return matching(*spec.pattern)
    if key.endswith("_directory"):
        return path
    if key.endswith("_gb"):
        return gibibytes(spec.minimum, spec.maximum or _MAX_NUMBER)
    if key.endswith("_mb"):
        return mebibytes(int(spec.minimum), int(spec.maximum or _MAX_INTEGER))
    by_type: dict[object, Parser] = {
        bool: boolean,
        int: integer(int(spec.minimum), int(spec.maximum or _MAX_INTEGER)),
        float: number(spec.minimum, spec.maximum or _MAX_NUMBER),
        str: text,
        Sequence[str]: directories,
    }
    if value_type not in by_type:
        raise TypeError(
            f"the setting {key} has the type {value_type}, for which there is no parser"
        )
    return by_type[value_type]


def _scalar_text(node: Node) -> str:
    """A scalar's text without the blanks around it, or "" if the node is not a scalar."""
    return node.value.strip() if isinstance(node.value, str) else ""


def boolean(node: Node) -> bool:
    if _scalar_text(node).lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[_scalar_text(node).lower()]


def integer(low: int = 0, high: int = _MAX_INTEGER) -> Callable[[Node], int]:
    def parse(node: Node) -> int:
        # "30.000" and "30,000" are refused: each is thirty in some countries and thirty thousand in
        # others. "30_000" and "30000.0" are accepted.
        digits = re.fullmatch(r"([+-]?[0-9][0-9_]{0,30})(\.0)?", _scalar_text(node))
        if not digits or not low <= (value := int(digits[1].replace("_", ""))) <= high:
            raise ValueError(f"a whole number from {low} to {high}")
        return value

    return parse


def number(low: float = 0, high: float = _MAX_NUMBER) -> Callable[[Node], float]:
    def parse(node: Node) -> float:
        digits = re.fullmatch(
            r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?", _scalar_text(node)
        )
        if not digits or not low <= (value := float(digits[0])) <= high:
            raise ValueError(f"a number from {low:g} to {high:g}")
        return value

    return parse


def gibibytes(low: float = 0, high: float = _MAX_NUMBER) -> Callable[[Node], float]:
    """A parser for a size, such as "500Gi" or "500". Bare numbers and the result are in GiB."""

    def parse(node: Node) -> float:
        with contextlib.suppress(ValueError):
            if low <= (value := float(parse_size(_scalar_text(node), GIB) / GIB)) <= high:
                return value
        raise ValueError(f"a number of GiB from {low:g} to {high:g}, or a size such as 500Gi")

    return parse


def mebibytes(low: int, high: int) -> Callable[[Node], int]:
    """A parser for a size that is a whole number of MiB. "1500Ki" is refused, not rounded."""

    def parse(node: Node) -> int:
        with contextlib.suppress(ValueError):
            has_unit = _scalar_text(node)[-1:].isalpha()
            value = parse_size(_scalar_text(node)) / MIB if has_unit else integer(low, high)(node)
            if value == int(value) and low <= value <= high:
                return int(value)
        raise ValueError(f"a whole number of MiB from {low} to {high}, or a size such as 1Gi")

    return parse


def text(node: Node) -> str:
    if not isinstance(node.value, str):
        raise ValueError("text")
    return node.value


def path(node: Node) -> str:
    if not isinstance(node.value, str) or not is_path(node.value):
        raise ValueError("a path")
    paths.require_local(node.value)
    return node.value


def is_path(text: str) -> bool:
    """Whether the text could be passed to a system call as a path. The path need not exist."""
    try:
        return bool(text.strip()) and "\0" not in text and len(os.fsencode(text)) <= _MAX_PATH_BYTES
    except UnicodeEncodeError:
        return False


def matching(pattern: str, expected: str) -> Callable[[Node], str]:
    def parse(node: Node) -> str:
        is_short_text = isinstance(node.value, str) and len(node.value) <= _MAX_ADDRESS_LENGTH
        if not is_short_text or not re.fullmatch(pattern, _scalar_text(node), re.ASCII):
            raise ValueError(expected)
        return _scalar_text(node)

    return parse


def one_of(*choices: str) -> Callable[[Node], str]:
    """A parser that ignores case and spaces, so "cache | posix" gives "Cache|Posix"."""

    def parse(node: Node) -> str:
        for choice in choices:
            if choice.lower() == _scalar_text(node).replace(" ", "").lower():
                return choice
        raise ValueError(" or ".join(f'"{choice}"' for choice in choices))

    return parse


def directories(node: Node) -> list[str]:
    """Parse paths that are joined by ":", as upstream writes them, or a list of paths.

    Only a list can hold a path that has a colon in it.
    """
    if isinstance(node.value, list):
        items = [item.value for item in node.value]
    else:
        items = list(paths.split(node.value)) if isinstance(node.value, str) else []
    roots = [item for item in items if isinstance(item, str) and is_path(item)]
    if not roots or len(roots) < len(items):
        raise ValueError('directories, in a list or joined by ":"')
    if len(roots) > paths.MAX_DIRECTORIES:
        raise ValueError(f"at most {paths.MAX_DIRECTORIES} directories")
    for root in roots:
        paths.require_local(root)
    if len({os.path.abspath(root) for root in roots}) < len(roots):
        raise ValueError("different directories")
    return roots


def anything(node: Node) -> object:
    """Accept any value. An empty text, list or mapping becomes None."""
    return node.value or None
