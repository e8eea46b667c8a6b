"""How large and intricate a source may be. Past a limit it is unreadable, and so undecided."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator

from ucm_adapt.check.errors import SourceError

# For a whole engine or plugin.
MOST_FILES = 200_000
MOST_BYTES = 256 << 20

# For one file.
FILE_BYTES = 4 << 20
FILE_STATEMENTS = 50_000
STATEMENT_TOKENS = 100_000
BLOCK_DEPTH = 100  # which is Python's own limit
EXPRESSION_DEPTH = 500  # libcst's parser overflows the native stack at a few thousand
QUOTED_ANNOTATION = 10_000  # in characters
MODULE_STEPS = 500_000

_FRAMES = 10 * EXPRESSION_DEPTH


class TooIntricateError(SourceError):
    """The steps for a module are used up, so the rest of it is not read."""


class Budget:
    """Counts the steps of inference, which a short source can make exponentially many."""

    def __init__(self) -> None:
        self._left = math.inf

    def spend(self, steps: float = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooIntricateError(f"following it takes over {MODULE_STEPS:,} steps, the limit")

    @contextlib.contextmanager
    def for_one_module(self) -> Iterator[None]:
        """Grants the steps, and enough stack for the deepest expression that is allowed."""
        self._left = MODULE_STEPS
        try:
            with deep_stack():
                yield
        finally:
            self._left = math.inf


@contextlib.contextmanager
def deep_stack() -> Iterator[None]:
    """Python's own limit on recursion would stop short of the deepest expression."""
    frames = sys.getrecursionlimit()
    sys.setrecursionlimit(max(frames, _FRAMES))
    try:
        yield
    except RecursionError:
        raise SourceError("its names and expressions are nested too deeply") from None
    finally:
        sys.setrecursionlimit(frames)
