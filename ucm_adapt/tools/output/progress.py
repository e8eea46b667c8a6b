"""Shows a command's progress on standard error, but only if that is a terminal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from tqdm import tqdm

# Receives the fraction of the work that is done, from 0 to 1, and a label for the current step.
Progress = Callable[[float, str], None]
# Receives a label for the current step, where the amount of work is not known.
Status = Callable[[str], None]

# tqdm hides a line that would be below the screen, and some containers' terminals report 0 rows.
_ROWS = 24


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yields a `Progress` function that redraws the bar. The bar is erased at the end."""
    layout = "|{bar:30}| {percentage:3.0f}% {desc}"
    with tqdm(total=1, bar_format=layout, leave=False, disable=None, nrows=_ROWS) as bar:

        def show(fraction: float, label: str) -> None:
            bar.n = fraction
            bar.set_description_str(label)

        yield show


@contextlib.contextmanager
def status_line() -> Iterator[Status]:
    """Yields a `Status` function that replaces the line's text. The line is erased at the end.

    An empty label erases the line at once, so that the caller can print to standard output.
    """
    with tqdm(bar_format="{desc}", leave=False, disable=None, nrows=_ROWS) as line:

        def show(label: str) -> None:
            line.clear()
            if label:
                line.set_description_str(label)

        yield show
