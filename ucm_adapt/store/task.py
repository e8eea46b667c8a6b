"""One batch of blocks on its way through the store."""

from __future__ import annotations

import enum
import math
import time

from ucm_adapt.store import _native
from ucm_adapt.store.memory import Memory

_SIGNAL_CHECK_S = 0.2


class Outcome(enum.IntEnum):
    """What became of one block. The values are those of `ucm::Outcome`."""

    PENDING = 0
    OK = 1  # present, loaded or stored
    MISSING = 2  # not stored
    DAMAGED = 3  # failed verification, and was removed
    FAILED = 4  # storage reported an error
    EXPIRED = 5  # the deadline passed
    DROPPED = 6  # never tried: a queue was full, or storage was not answering
    CANCELLED = 7


class Task:
    """Only `wait` blocks. A task is done by its deadline, whatever storage or the device does."""

    def __init__(self, native: _native.Task, memory: Memory | None, tag: object) -> None:
        self._native = native
        self._memory = memory  # kept valid for as long as the task may use it
        self.tag = tag

    def done(self) -> bool:
        """Whether every block has its outcome."""
        return self._native.done()

    def released(self) -> bool:
        """Whether the slots are the caller's again. A dump gets here before it is written."""
        return self._native.released()

    def stalled(self) -> list[int]:
        """The blocks, by index, whose copy on an accelerator has run past `copy_timeout_ms`.

        They have failed, and the task can be done, but the copy may yet touch their slots.
        """
        return self._native.stalled()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the task is done, or for `timeout` seconds. Returns `done()`."""
        until = time.monotonic() + (math.inf if timeout is None else timeout)
        # In slices, since Python handles Ctrl-C only between native calls.
        while (left := until - time.monotonic()) > _SIGNAL_CHECK_S:
            if self._native.wait(_SIGNAL_CHECK_S):
                return True
        return self._native.wait(max(left, 0))

    def cancel(self) -> None:
        """Give up on the pending blocks. A copy that is running still has to end or stall."""
        self._native.cancel()

    def outcomes(self) -> list[Outcome]:
        return [Outcome(code) for code in self._native.outcomes()]

    def count(self, outcome: Outcome) -> int:
        return self._native.outcomes().count(outcome)

    def counts(self) -> dict[Outcome, int]:
        """How many blocks have each outcome that occurs."""
        codes = self._native.outcomes()
        return {Outcome(code): codes.count(code) for code in sorted(set(codes))}

    def prefix(self) -> int:
        """How many blocks at the start are `OK`."""
        codes = self._native.outcomes()
        return len(codes) - len(codes.lstrip(bytes([Outcome.OK])))

    def error(self) -> str:
        """Why the first damaged, failed or dropped block was so; empty if there is none."""
        return self._native.error()

    def elapsed(self) -> float:
        """Seconds from submission until the task was done, or until now."""
        return self._native.elapsed()
