"""`Task`, the handle of one lookup or transfer, and the outcomes of its blocks."""

from __future__ import annotations

import enum
import math
import time

from ucm_adapt.store import _native
from ucm_adapt.store.memory import Memory

_SIGNAL_CHECK_S = 0.2


class Outcome(enum.IntEnum):
    """What became of one block. The values are those of the C++ `ucm::Outcome`."""

    PENDING = 0
    OK = 1  # The block was found, loaded or stored.
    MISSING = 2  # The store does not have the block.
    DAMAGED = 3  # The block failed verification, and was removed.
    FAILED = 4  # Storage reported an error, or a copy on the device failed or stalled.
    EXPIRED = 5  # The task's deadline passed first.
    DROPPED = 6  # The block was not tried, because a queue was full or storage was not answering.
    CANCELLED = 7


class Task:
    """A batch of blocks that the store is working on, with an outcome for each.

    A task is done by its deadline, whatever storage or the device does. Only `wait` blocks.
    """

    def __init__(self, native: _native.Task, memory: Memory | None, tag: object) -> None:
        self._native = native
        self._memory = memory  # This reference keeps the memory valid while the task may use it.
        self.tag = tag

    def done(self) -> bool:
        """Whether every block has its outcome."""
        return self._native.done()

    def released(self) -> bool:
        """Whether the store will never touch the slots again, so that the caller may reuse them.

        A dump is released once its blocks are copied out, which is before they are written.
        """
        return self._native.released()

    def stalled(self) -> list[int]:
        """The indices of the blocks whose copy on an accelerator has run past `copy_timeout_ms`.

        These blocks have failed and the task may be done, but the copy can still touch their slots.
        """
        return self._native.stalled()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the task is done, or for `timeout` seconds. Returns `done()`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        # Python handles Ctrl-C only between native calls, so a long wait is split into short ones.
        while (left := deadline - time.monotonic()) > _SIGNAL_CHECK_S:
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
        """The number of blocks with each outcome. An outcome that no block has is left out."""
        codes = self._native.outcomes()
        return {Outcome(code): codes.count(code) for code in sorted(set(codes))}

    def prefix(self) -> int:
        """The number of leading blocks that are `OK`: 2 for `[OK, OK, MISSING, OK]`."""
        codes = self._native.outcomes()
        return len(codes) - len(codes.lstrip(bytes([Outcome.OK])))

    def error(self) -> str:
        """The cause for the first damaged, failed or dropped block, or an empty text if none.

        A dump also gives the cause of an expired block, and of one cancelled while it was held up.
        """
        return self._native.error()

    def elapsed(self) -> float:
        """The seconds from submission until the task was done, or until now if it is not."""
        return self._native.elapsed()
