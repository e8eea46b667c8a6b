"""The device that holds the caller's KV memory."""

from __future__ import annotations

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.log import logger
from ucm_adapt.store import _native
from ucm_adapt.store.options import DRIVER_COPIES


class Device:
    """Copies blocks between the caller's memory and the store's buffers in host memory."""

    def __init__(self, native: _native.Device) -> None:
        self.native = native

    @classmethod
    def host(cls) -> Device:
        """The device for KV in host memory, which copies with `memcpy`."""
        return cls(_native.host_device())

    @classmethod
    def cuda(
        cls,
        ordinal: int,
        *,
        streams: int = 4,
        copy: str = "auto",
        timeout: float = 5.0,
        page_bytes: int = 0,
    ) -> Device:
        """Open the NVIDIA GPU that torch calls `cuda:ordinal`, through the CUDA driver.

        This runs a self-test of the copy paths, so call it while the GPU is idle. It raises
        `UnsupportedError` if the GPU cannot be used, whereas `ucm_adapt.devices.open_device` would
        fall back on torch's copies.

        A copy counts as stalled after `timeout` seconds. If `page_bytes` gives the size of a
        typical page, `copy="auto"` times the paths on that size and prefers the quickest.
        """
        if copy not in DRIVER_COPIES:
            raise ValueError(f"copy must be one of {', '.join(DRIVER_COPIES)}, not {copy!r}")
        try:
            path = DRIVER_COPIES.index(copy)
            native = _native.cuda_device(ordinal, streams, path, timeout, page_bytes)
        except RuntimeError as error:
            raise UnsupportedError(
                f"cannot use cuda:{ordinal} with cuda_copy set to {copy}: {error}"
            ) from None
        for notice in native.take_notices():
            logger.warning("cuda:%d: %s", ordinal, notice)
        return cls(native)

    @property
    def pinned_bytes(self) -> int:
        """The bytes of stores' buffers that are page-locked for this device's copies."""
        return self.native.pinning()[0]

    @property
    def pageable_bytes(self) -> int:
        """The bytes of stores' buffers that could not be page-locked, and so copy more slowly."""
        return self.native.pinning()[1]

    def record_fence(self, stream: int) -> _native.Fence:
        """Return a fence that opens when the work now queued on a stream has finished.

        `stream` is a CUDA stream's handle. This is the equivalent of `cudaEventRecord`.
        """
        return self.native.mark(stream)

    def __str__(self) -> str:
        return self.native.describe()
