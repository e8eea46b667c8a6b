"""The `torch` copy path: a device that copies with torch's own operations, on any accelerator.

The native `PortableDevice` queues the copies, batches them and watches their deadlines. This module
supplies its threads: one for each copy stream, and one that opens fences.
"""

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
from ucm_adapt.devices.torch_stream import STAGING_BYTES, CopyStream, wait_for
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Device, _native

_SELF_TEST_TIMEOUT_S = 30
_STOP_TIMEOUT_S = 1.0

# Each item is a fence, with the event after which it opens. None tells the thread to end.
_FenceQueue = queue.SimpleQueue[tuple["torch.Event", _native.ManualFence] | None]


def current_stream(device: torch.device) -> int:
    """The handle to pass as a transfer's `stream`, so that it waits for this thread's kernels."""
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0


class TorchDevice(Device):
    """Copies to and from the memory of `tensors` on side streams, through pinned staging buffers.

    Only a `cuda` stream has a handle. On any other accelerator, a transfer waits for the current
    stream of the thread that starts it. The constructor runs a self-test, and raises
    `UnsupportedError` if that fails.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], *, streams: int = 4, timeout: float = 5.0
    ) -> None:
        self._device = tensors[0].device
        storages = Storages(tensors)
        self._torch = torch.get_device_module(storages.device)
        self._pending_fences: _FenceQueue = queue.SimpleQueue()
        native = _native.PortableDevice(str(self._device), "torch", streams, timeout)
        super().__init__(native)

        # The threads must not reference this object, because its finalizer is what stops them.
        closed = threading.Event()
        started: list[concurrent.futures.Future[None]] = [
            concurrent.futures.Future() for _ in range(streams)
        ]
        jobs = [functools.partial(_serve, native, storages, closed, each) for each in started]
        jobs.append(functools.partial(_open_fences, self._pending_fences, closed))
        threads = [threading.Thread(target=job, name="ucm-torch", daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        stop = weakref.finalize(self, _stop, native, self._pending_fences, closed, threads)
        try:
            for self_test in concurrent.futures.as_completed(started, _SELF_TEST_TIMEOUT_S):
                self_test.result()
        except (concurrent.futures.TimeoutError, RuntimeError) as error:
            stop()
            late = isinstance(error, concurrent.futures.TimeoutError)
            cause = f"it did not end within {_SELF_TEST_TIMEOUT_S} s" if late else error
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
                self._pending_fences.put((event, fence))
        except RuntimeError as error:  # This fails the transfer, and not the engine's step.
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
    """The thread of one copy stream. It tests the stream, and then copies until the close."""
    # KV tensors that the engine made in inference mode can be written only in that mode.
    with torch.inference_mode():
        try:
            copy_stream = CopyStream(storages, closed)
            copy_stream.self_test()
        except Exception as error:  # noqa: BLE001 - the constructor raises it
            started.set_exception(error)
            return
        started.set_result(None)
        native.serve(copy_stream.staging_address, STAGING_BYTES, copy_stream.try_copy)


def _open_fences(pending_fences: _FenceQueue, closed: threading.Event) -> None:
    """The thread that opens each fence once its event has happened."""
    while (item := pending_fences.get()) is not None:
        event, fence = item
        try:
            fence.open("" if wait_for(event, closed.is_set) else "the device is closed")
        except RuntimeError as error:
            fence.open(f"cannot follow the engine's stream: {error}")


def _stop(
    native: _native.PortableDevice,
    pending_fences: _FenceQueue,
    closed: threading.Event,
    threads: Sequence[threading.Thread],
) -> None:
    """Stop the device's threads, when the device is collected or the interpreter exits.

    A thread that asks for the GIL from native code after the interpreter has exited aborts the
    process, so no thread may be left where it could do that.
    """
    native.close()
    pending_fences.put(None)
    _join(threads, _STOP_TIMEOUT_S)
    closed.set()
    # A thread that still polls for a copy now sees `closed`. Give it time to block for good.
    _join(threads, _STOP_TIMEOUT_S / 4)


def _join(threads: Sequence[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
