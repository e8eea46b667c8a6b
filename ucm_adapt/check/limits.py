"""Limits on the size and complexity of a source, so that any input gets an answer in time.

A file that exceeds a limit is reported as unreadable, which makes its verdict `undecided`.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator

from ucm_adapt.check.errors import SourceError

# These limits are for a whole engine or plugin.
MAX_FILES = 200_000
MAX_BYTES = 256 << 20

# These limits are for one file.
FILE_BYTES = 4 << 20
FILE_STATEMENTS = 50_000
STATEMENT_TOKENS = 100_000
BLOCK_DEPTH = 100  # Python has the same limit.
EXPRESSION_DEPTH = 500  # libcst's parser overflows the native stack at a few thousand.
QUOTED_ANNOTATION = 10_000  # This is a length in characters.
MODULE_STEPS = 500_000

_FRAMES = 10 * EXPRESSION_DEPTH


class BudgetExceededError(SourceError):
    """A module has used up its inference steps, so the rest of it is not checked."""


class Budget:
    """Counts the steps of inference, of which even a short source can need exponentially many.

    Steps are counted in place of time so that the verdict does not depend on the machine's speed.
    There is no limit outside `for_one_module`.
    """

    def __init__(self) -> None:
        self._left = math.inf

    def spend(self, steps: float = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise BudgetExceededError(f"following it takes over {MODULE_STEPS:,} steps, the limit")

    @contextlib.contextmanager
    def for_one_module(self) -> Iterator[None]:
        """Allow MODULE_STEPS steps, and enough stack for the deepest allowed expression."""
        self._left = MODULE_STEPS
        try:
            with deep_stack():
                yield
        finally:
            self._left = math.inf


@contextlib.contextmanager
def deep_stack() -> Iterator[None]:
    """Raise Python's recursion limit, which is too low for EXPRESSION_DEPTH levels."""
    frames = sys.getrecursionlimit()
    sys.setrecursionlimit(max(frames, _FRAMES))
    try:
        yield
    except RecursionError:
        raise SourceError("its names and expressions are nested too deeply") from None
    finally:
        sys.setrecursionlimit(frames)
