"""Where the caller's KV memory lives."""

from __future__ import annotations

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.log import logger
from ucm_adapt.store import _native
from ucm_adapt.store.options import DRIVER_COPIES


class Device:
    def __init__(self, native: _native.Device) -> None:
        self.native = native

    @classmethod
    def host(cls) -> Device:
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
        """An NVIDIA GPU, as torch numbers them. Runs a self-test, so call it while that is idle.

        A copy that takes over `timeout` seconds stalls. With the size of a typical page, `auto`
        prefers the quicker path. `ucm_adapt.devices.open_device` can also fall back on torch.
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
        """Of the buffers that stores have prepared for the driver's copies."""
        return self.native.pinning()[0]

    @property
    def pageable_bytes(self) -> int:
        """The rest of those buffers, which could not be pinned."""
        return self.native.pinning()[1]

    def record_fence(self, stream: int) -> _native.Fence:
        """The point that the work on the stream with that handle has been queued up to."""
        return self.native.mark(stream)

    def __str__(self) -> str:
        return self.native.describe()
