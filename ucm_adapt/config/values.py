"""Parsers for the kinds of value. Each raises ValueError with what it expected."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable

from ucm_adapt.config import paths as places
from ucm_adapt.config.document import Node
from ucm_adapt.sizes import GIB, MIB, parse_size

Parser = Callable[[Node], object]

_LONGEST_PATH = 4095  # in bytes, on Linux
_LONGEST_ADDRESS = 4096
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def _word(node: Node) -> str:
    return node.value.strip() if isinstance(node.value, str) else ""


def boolean(node: Node) -> bool:
    if _word(node).lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[_word(node).lower()]


def integer(low: int = 0, high: int = 2**31 - 1) -> Callable[[Node], int]:
    def parse(node: Node) -> int:
        # "30.000" and "30,000" are refused: each means two things, depending on the country.
        digits = re.fullmatch(r"([+-]?[0-9][0-9_]{0,30})(\.0)?", _word(node))
        if not digits or not low <= (value := int(digits[1].replace("_", ""))) <= high:
            raise ValueError(f"a whole number from {low} to {high}")
        return value

    return parse


def number(low: float = 0, high: float = 1e9) -> Callable[[Node], float]:
    def parse(node: Node) -> float:
        digits = re.fullmatch(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?", _word(node))
        if not digits or not low <= (value := float(digits[0])) <= high:
            raise ValueError(f"a number from {low:g} to {high:g}")
        return value

    return parse


def gibibytes(low: float = 0, high: float = 1e9) -> Callable[[Node], float]:
    def parse(node: Node) -> float:
        with contextlib.suppress(ValueError):
            if low <= (value := float(parse_size(_word(node), GIB) / GIB)) <= high:
                return value
        raise ValueError(f"a number of GiB from {low:g} to {high:g}, or a size such as 500Gi")

    return parse


def mebibytes(low: int, high: int) -> Callable[[Node], int]:
    def parse(node: Node) -> int:
        with contextlib.suppress(ValueError):
            has_unit = _word(node)[-1:].isalpha()
            value = parse_size(_word(node)) / MIB if has_unit else integer(low, high)(node)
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
    places.require_local(node.value)
    return node.value


def is_path(text: str) -> bool:
    """Whether the system could be asked about it."""
    try:
        return bool(text.strip()) and "\0" not in text and len(os.fsencode(text)) <= _LONGEST_PATH
    except UnicodeEncodeError:
        return False


def matching(pattern: str, expected: str) -> Callable[[Node], str]:
    def parse(node: Node) -> str:
        is_short_text = isinstance(node.value, str) and len(node.value) <= _LONGEST_ADDRESS
        if not is_short_text or not re.fullmatch(pattern, _word(node), re.ASCII):
            raise ValueError(expected)
        return _word(node)

    return parse


def one_of(*choices: str) -> Callable[[Node], str]:
    def parse(node: Node) -> str:
        for choice in choices:
            if choice.lower() == _word(node).replace(" ", "").lower():
                return choice
        raise ValueError(" or ".join(f'"{choice}"' for choice in choices))

    return parse


def directories(node: Node) -> list[str]:
    """Paths joined by ":", as upstream writes them, or a list, whose paths may have colons."""
    if isinstance(node.value, list):
        items = [item.value for item in node.value]
    else:
        items = list(places.split(node.value)) if isinstance(node.value, str) else []
    paths = [item for item in items if isinstance(item, str) and is_path(item)]
    if not paths or len(paths) < len(items):
        raise ValueError('directories, in a list or joined by ":"')
    if len(paths) > places.MAX_DIRECTORIES:
        raise ValueError(f"at most {places.MAX_DIRECTORIES} directories")
    for each in paths:
        places.require_local(each)
    if len({os.path.abspath(path) for path in paths}) < len(paths):
        raise ValueError("different directories")
    return paths


def anything(node: Node) -> object:
    return node.value or None
