"""A one-line progress bar, for terminals only."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

_WIDTH = 30
_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that replaces the line's text. The line is erased at the end."""

    def draw(text: str) -> None:
        if sys.stderr.isatty():
            print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)

    try:
        yield draw
    finally:
        draw("")


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yields a function of the fraction that is done and a label. The bar is erased at the end."""
    with status_line() as draw:

        def show(fraction: float, label: str) -> None:
            draw(f"[{'#' * round(fraction * _WIDTH):{_WIDTH}}] {fraction:4.0%} {label}")

        yield show
