"""One copy stream of the `torch` path, with a staging buffer on the host and one on the device."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Sequence

import torch

from ucm_adapt.devices.torch_pages import Storages

# The size of each staging buffer. It is small because the engine has all but filled the device.
STAGING_BYTES = 8 << 20
_POLL_S = 1e-4

# A run is a contiguous piece of the engine's memory. Each item here is a size, with the addresses
# of the runs of that size in rising order. In the staging buffer, all the runs lie back to back.
Runs = Sequence[tuple[int, Sequence[int]]]


def wait_for(event: torch.Event, should_stop: Callable[[], bool]) -> bool:
    """Wait for the event, and return True. Return False as soon as `should_stop()` is true.

    This polls and sleeps, because `Event.synchronize` would spin on one of the engine's cores.
    """
    while not event.query():
        if should_stop():
            return False
        time.sleep(_POLL_S)
    return True


class CopyStream:
    """A side stream that moves many pages between the host and the device as one copy.

    A load copies the host's staging buffer to the device's, and scatters the pages from there. A
    save gathers the pages, and copies the other way. Only the thread that made the stream uses it.
    """

    def __init__(self, storages: Storages, closed: threading.Event) -> None:
        device = storages.device
        self._storages, self._closed = storages, closed
        self._torch = torch.get_device_module(device)
        self._torch.set_device(device)
        # torch hands out streams from a small pool for each priority. With a high priority, this
        # stream cannot turn out to be one that the engine also uses.
        self._stream = self._torch.Stream(priority=-1)
        is_accelerator = device.type != "cpu"
        self._on_host = torch.empty(
            STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_accelerator
        )
        with self._torch.stream(self._stream):
            self._on_device = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
        self.staging_address: int = self._on_host.data_ptr()

    def try_copy(self, to_engine: bool, runs: Runs) -> str:
        """Copy the runs, and return the error or "". Nothing is in flight when this returns."""
        try:
            self._copy(self._storages, to_engine, runs)
        except (RuntimeError, ValueError) as error:
            return f"a torch copy failed: {error}"
        return ""

    def self_test(self) -> None:
        """Copy runs of several sizes and alignments both ways. Raises `RuntimeError` if wrong."""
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
            finally:
                # Wait even after a failure, so that what was already queued cannot land later.
                done = self._torch.Event()
                done.record(self._stream)
                if not wait_for(done, self._closed.is_set):
                    # The device was closed with this copy in flight. Returning would tell the store
                    # that the memory is free again, so block for good.
                    threading.Event().wait()
