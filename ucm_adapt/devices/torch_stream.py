"""One side stream, with a staging buffer at each end of the link."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Sequence

import torch

from ucm_adapt.devices.torch_pages import Storages

# On the host and on the device, whose memory the engine has all but filled.
STAGING_BYTES = 8 << 20
_POLL_S = 1e-4

# The size of some runs, and their addresses in rising order. They lie back to back in staging.
Runs = Sequence[tuple[int, Sequence[int]]]


def wait_for(event: torch.Event, given_up: Callable[[], bool]) -> bool:
    """Polls, since torch's own wait spins on one of the engine's cores."""
    while not event.query():
        if given_up():
            return False
        time.sleep(_POLL_S)
    return True


class Lane:
    """For the thread that made it. Many pages cross the link as one copy."""

    def __init__(self, storages: Storages, closed: threading.Event) -> None:
        device = storages.device
        self._storages, self._closed = storages, closed
        self._torch = torch.get_device_module(device)
        self._torch.set_device(device)
        # torch hands streams out of a small pool, and the engine's come from the other one.
        self._stream = self._torch.Stream(priority=-1)
        is_remote = device.type != "cpu"
        self._on_host = torch.empty(
            STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_remote
        )
        with self._torch.stream(self._stream):
            self._on_device = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
        self.staging_address: int = self._on_host.data_ptr()

    def try_copy(self, to_engine: bool, runs: Runs) -> str:
        """Returns the error, or "" if there was none. Nothing is in flight by then."""
        try:
            self._copy(self._storages, to_engine, runs)
        except (RuntimeError, ValueError) as error:
            return f"a torch copy failed: {error}"
        return ""

    def self_test(self) -> None:
        """Checks each kind of run against torch's plainest copies. Raises `RuntimeError`."""
        offsets = [(7, [1, 100]), (1001, [2002, 5005, 7007]), (4096, [8192, 16384, 28672])]
        expected = torch.frombuffer(bytearray(random.Random(0).randbytes(32768)), dtype=torch.uint8)
        spans = [slice(at, at + size) for size, starts in offsets for at in starts]
        staged = self._on_host[: sum(span.stop - span.start for span in spans)]
        with self._torch.stream(self._stream):
            scratch = expected.to(self._storages.device, copy=True)
            runs = [(size, [scratch.data_ptr() + at for at in starts]) for size, starts in offsets]
            self._copy(Storages([scratch]), False, runs)
            is_right = staged.equal(torch.cat([expected[span] for span in spans]))
            for changed in (staged, *(expected[span] for span in spans)):
                changed.bitwise_not_()
            self._copy(Storages([scratch]), True, runs)
            if not (is_right and scratch.cpu().equal(expected)):
                raise RuntimeError("it got other bytes back than it sent")

    def _copy(self, storages: Storages, to_engine: bool, runs: Runs) -> None:
        total = sum(size * len(addresses) for size, addresses in runs)
        on_host, on_device = self._on_host[:total], self._on_device[:total]
        with self._torch.stream(self._stream):
            try:
                if to_engine:
                    on_device.copy_(on_host, non_blocking=True)
                sizes = [size * len(addresses) for size, addresses in runs]
                for (size, addresses), staged in zip(runs, on_device.split(sizes), strict=True):
                    storages.copy(to_engine, addresses, size, staged)
                if not to_engine:
                    on_host.copy_(on_device, non_blocking=True)
            finally:  # what was queued before a failure must not land later
                done = self._torch.Event()
                done.record(self._stream)
                if not wait_for(done, self._closed.is_set):
                    threading.Event().wait()  # for good, since the copy must not pass for ended
