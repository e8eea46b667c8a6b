"""Where the caller's KV memory lives."""

from __future__ import annotations

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import _native
from ucm_adapt.store.config.settings import CUDA_COPIES


class Device:
    def __init__(self, native: _native.Device) -> None:
        self.native = native

    @classmethod
    def host(cls) -> Device:
        return cls(_native.host_device())

    @classmethod
    def cuda(cls, ordinal: int, *, streams: int = 4, copy: str = "auto") -> Device:
        """A GPU, as torch numbers them. Runs a self-test, so call it while the GPU is idle."""
        if copy not in CUDA_COPIES:
            raise ValueError(f"copy must be one of {', '.join(CUDA_COPIES)}, not {copy!r}")
        try:
            return cls(_native.cuda_device(ordinal, streams, CUDA_COPIES.index(copy)))
        except RuntimeError as error:
            raise UnsupportedError(
                f"cannot use cuda:{ordinal} with cuda_copy set to {copy}: {error}"
            ) from None

    def __str__(self) -> str:
        return self.native.describe()
