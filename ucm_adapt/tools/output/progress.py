"""Shows a command's progress on standard error, but only if that is a terminal."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterator
from typing import NoReturn

from tqdm import tqdm

# Receives the fraction of the work that is done, from 0 to 1, and a label for the current step.
Progress = Callable[[float, str], None]
# Receives a label for the current step, where the amount of work is not known.
Status = Callable[[str], None]


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yields a `Progress` function that redraws the bar. The bar is erased at the end."""
    with _line("|{bar:30}| {percentage:3.0f}% {desc}") as bar:

        def show(fraction: float, label: str) -> None:
            bar.n = fraction
            bar.set_description_str(label)

        yield show


@contextlib.contextmanager
def status_line() -> Iterator[Status]:
    """Yields a `Status` function that replaces the line's text. The line is erased at the end.

    An empty label erases the line at once, so that the caller can print to standard output.
    """
    with _line("{desc}") as line:

        def show(label: str) -> None:
            line.clear()
            if label:
                line.set_description_str(label)

        yield show


def _line(layout: str) -> tqdm[NoReturn]:
    # Some containers' terminals report a size of 0, at which tqdm would cut or hide the line.
    # shutil reports 80 by 24 for those.
    columns, rows = shutil.get_terminal_size()
    return tqdm(
        total=1, bar_format=layout, ncols=columns - 1, nrows=rows, leave=False, disable=None
    )
