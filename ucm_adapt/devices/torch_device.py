"""A device for any accelerator that torch has, whose copies are torch's own operations."""

from __future__ import annotations

import concurrent.futures
import functools
import queue
import threading
import time
import weakref
from collections.abc import Sequence

import torch

from ucm_adapt.devices.torch_pages import Storages
from ucm_adapt.devices.torch_stream import STAGING_BYTES, Lane, wait_for
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Device, _native

_START_UP_S = 30
_STOP_S = 1.0

_Marks = queue.SimpleQueue[tuple["torch.Event", _native.ManualFence] | None]


def current_stream(device: torch.device) -> int:
    """The `stream` to give a transfer, so that it follows what this thread has queued there."""
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0


class TorchDevice(Device):
    """Reaches the storages of `tensors` on side streams, through pinned staging buffers.

    Only `cuda` streams have handles: elsewhere a transfer follows the current stream of the thread
    that starts it. The device runs a self-test, and raises `UnsupportedError` if that fails.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], *, streams: int = 4, timeout: float = 5.0
    ) -> None:
        self._device = tensors[0].device
        storages = Storages(tensors)
        self._torch = torch.get_device_module(storages.device)
        self._marks: _Marks = queue.SimpleQueue()
        native = _native.PortableDevice(str(self._device), "torch", streams, timeout)
        super().__init__(native)

        # The threads hold no reference to this object, whose end stops them.
        closed = threading.Event()
        started: list[concurrent.futures.Future[None]] = [
            concurrent.futures.Future() for _ in range(streams)
        ]
        jobs = [functools.partial(_serve, native, storages, closed, each) for each in started]
        jobs.append(functools.partial(_open_fences, self._marks, closed))
        threads = [threading.Thread(target=job, name="ucm-torch", daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        stop = weakref.finalize(self, _stop, native, self._marks, closed, threads)
        try:
            for lane in concurrent.futures.as_completed(started, _START_UP_S):
                lane.result()
        except (concurrent.futures.TimeoutError, RuntimeError) as error:
            stop()
            late = isinstance(error, concurrent.futures.TimeoutError)
            cause = f"it did not end within {_START_UP_S} s" if late else error
            raise UnsupportedError(
                f"cannot use {self._device}: the self-test of torch copies failed: {cause}"
            ) from error

    def record_fence(self, stream: int) -> _native.Fence:
        fence = _native.ManualFence()
        try:
            event = self._torch.Event()
            event.record(self._stream(stream))
            if event.query():
                fence.open("")
            else:
                self._marks.put((event, fence))
        except RuntimeError as error:  # it costs the transfer, and not the engine's step
            fence.open(f"cannot follow the engine's stream: {error}")
        return fence

    def _stream(self, handle: int) -> torch.Stream:
        if handle == current_stream(self._device):
            return self._torch.current_stream(self._device)
        if self._device.type != "cuda":
            raise ValueError(f"a stream of {self._device} has no handle, so give stream=0")
        if handle == 0:
            return torch.cuda.default_stream(self._device)
        return torch.cuda.ExternalStream(handle, self._device)


def _serve(
    native: _native.PortableDevice,
    storages: Storages,
    closed: threading.Event,
    started: concurrent.futures.Future[None],
) -> None:
    with torch.inference_mode():
        try:
            lane = Lane(storages, closed)
            lane.self_test()
        except Exception as error:  # noqa: BLE001 - the constructor raises it
            started.set_exception(error)
            return
        started.set_result(None)
        native.serve(lane.staging_address, STAGING_BYTES, lane.try_copy)


def _open_fences(marks: _Marks, closed: threading.Event) -> None:
    while (mark := marks.get()) is not None:
        event, fence = mark
        try:
            fence.open("" if wait_for(event, closed.is_set) else "the device is closed")
        except RuntimeError as error:
            fence.open(f"cannot follow the engine's stream: {error}")


def _stop(
    native: _native.PortableDevice,
    marks: _Marks,
    closed: threading.Event,
    threads: Sequence[threading.Thread],
) -> None:
    """Also runs at exit: a thread that took the GIL in native code after that would abort."""
    native.close()
    marks.put(None)
    _join(threads, _STOP_S)
    closed.set()
    _join(threads, _STOP_S / 4)  # time for those that still poll to park


def _join(threads: Sequence[threading.Thread], seconds: float) -> None:
    until = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(until - time.monotonic(), 0))
