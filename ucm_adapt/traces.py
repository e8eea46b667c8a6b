"""Records requests for `ucm-adapt replay`, in the format of Mooncake's public traces.

A line has a request's time, its lengths, and an id for each block of its prompt. It has no text and
no tokens. The engine's thread only appends to a queue, and a thread of our own hashes and writes.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ucm_adapt.config import Settings
from ucm_adapt.errors import ConfigError
from ucm_adapt.keys import Chain
from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.sizes import GIB

BLOCK_TOKENS = 512  # the format fixes this, whatever block size the engine has
# While prompts of this many tokens wait to be hashed, new requests are left out of the trace.
MAX_QUEUED_TOKENS = 1 << 22
# Lines are written in order of arrival, so they wait behind a request that has not ended. Once more
# than this many lines wait, the ones that have ended are written out of order.
MAX_HELD_LINES = 4096
_INTERVAL_S = 0.2
_ID_BITS = 53  # a double holds 53 bits, so every JSON reader keeps such an id exact


@dataclass(eq=False)
class Line:
    """One request in a trace. The line is written once its owner has set `output_length`."""

    timestamp: int  # in milliseconds since 1970
    input_length: int
    output_length: int | None = None
    hash_ids: list[int] = field(default_factory=list)


class Recorder:
    """Writes a new trace file in `directory`, until the file has `capacity` bytes."""

    def __init__(self, directory: str, capacity: int) -> None:
        name = f"trace-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
        self.path = Path(os.path.expanduser(directory), name).absolute()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("xb", buffering=0)
        except OSError as error:
            raise ConfigError(
                f'cannot record traces in "{directory}": {error.strerror}; set trace_directory'
            ) from None
        self.left_out = 0
        self._capacity = capacity
        self._queue: deque[tuple[Line, Chain, Sequence[int]]] = deque()
        # The difference of these two totals is the queue's size. Each total is written by one
        # thread only, so neither needs a lock.
        self._queued_tokens = self._hashed_tokens = 0
        self._held: deque[Line] = deque()  # the lines that are hashed, but not yet written
        # Timestamps follow the monotonic clock, so they never go back when the time is set.
        self._epoch = time.time() - time.monotonic()
        self._closing = threading.Event()
        self._warn = ThrottledWarning()
        self._thread = threading.Thread(target=self._run, name="ucm-trace", daemon=True)
        self._thread.start()

    def begin(self, chain: Chain, prompt: Sequence[int]) -> Line:
        """Starts a request's line, and returns it.

        `chain` has to be empty, with blocks of `BLOCK_TOKENS`. The recorder's thread uses both
        arguments later, so the caller must not change them.
        """
        line = Line(int((self._epoch + time.monotonic()) * 1000), len(prompt))
        if self._closing.is_set():
            return line
        if self._queued_tokens - self._hashed_tokens < MAX_QUEUED_TOKENS:
            self._queued_tokens += len(prompt) + BLOCK_TOKENS
            self._queue.append((line, chain, prompt))
        else:
            self.left_out += 1
            self._warn(f"{self.path} cannot keep up, and lacks {self.left_out} requests so far")
        return line

    def close(self, timeout: float) -> None:
        """Writes the requests that have ended, unless that takes over `timeout` seconds."""
        self._closing.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        closing = False
        with self._file:
            while not closing:
                closing = self._closing.wait(_INTERVAL_S)
                self._hash_prompts()
                if problem := self._write(self._take_ended(closing)):
                    logger.warning("stopped recording %s: %s", self.path, problem)
                    self._closing.set()
                    break
        self._queue.clear()
        self._held.clear()

    def _hash_prompts(self) -> None:
        for _ in range(len(self._queue)):
            line, chain, prompt = self._queue.popleft()
            # The format has an id for a last block that is not whole, so pad that block.
            padded = [*prompt, *[-1] * (-len(prompt) % BLOCK_TOKENS)]
            # Hashing one block at a time lets the engine's thread take the GIL between blocks.
            for blocks in range(len(padded) // BLOCK_TOKENS):
                chain.extend(padded, blocks + 1)
            line.hash_ids = [int.from_bytes(h[:8], "big") >> (64 - _ID_BITS) for h in chain.hashes]
            self._held.append(line)
            self._hashed_tokens += len(prompt) + BLOCK_TOKENS

    def _take_ended(self, closing: bool) -> list[Line]:
        """Removes and returns the lines that are due to be written."""
        held = self._held
        ended: list[Line] = []
        unfinished: list[Line] = []
        while held and (held[0].output_length is not None or closing or len(held) > MAX_HELD_LINES):
            line = held.popleft()
            (unfinished if line.output_length is None else ended).append(line)
        held.extendleft(reversed(unfinished))
        return ended

    def _write(self, lines: Sequence[Line]) -> str:
        """Appends `lines`. If recording has to stop, returns the reason, or else an empty string.

        The file ends with a whole line in either case.
        """
        for line in lines:
            data, size = f"{json.dumps(vars(line))}\n".encode(), self._file.tell()
            if size + len(data) > self._capacity:
                return "it has reached trace_capacity_gb"
            try:
                if self._file.write(data) < len(data):
                    self._file.truncate(size)
                    return "the disk is full"
            except OSError as error:
                return str(error)
        return ""


def open_recorder(settings: Settings) -> Recorder | None:
    """Starts the recorder that `settings` ask for. Without `enable_record_traces` there is none."""
    if not settings.enable_record_traces:
        return None
    recorder = Recorder(settings.trace_directory, math.ceil(settings.trace_capacity_gb * GIB))
    logger.info("recording requests in %s", recorder.path)
    return recorder


def require_trace_directory(directory: str) -> None:
    """Raises the error that a recorder in `directory` would raise, and leaves no file behind."""
    recorder = Recorder(directory, capacity=0)
    recorder.close(0)
    recorder.path.unlink(missing_ok=True)
