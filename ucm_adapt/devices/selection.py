"""Chooses a copy path: those of NVIDIA's driver if they work, and otherwise torch's operations."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ucm_adapt.devices.torch_device import TorchDevice
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.log import logger
from ucm_adapt.store import Device, StoreConfig
from ucm_adapt.store.options import CUDA_COPIES


def is_nvidia(device: torch.device) -> bool:
    """Whether the device is an NVIDIA GPU. torch gives an AMD GPU the type `cuda` too."""
    return bool(device.type == "cuda" and torch.version.hip is None)


def copy_paths(device: torch.device) -> tuple[str, ...]:
    """The values of `cuda_copy` that suit this kind of device. The device is not initialised."""
    return CUDA_COPIES if is_nvidia(device) else ("auto", "torch")


def open_device(
    tensors: Sequence[torch.Tensor], config: StoreConfig, page_bytes: int = 0
) -> Device:
    """Open the device on which all `tensors` lie, for a `Memory` within those tensors.

    This runs a self-test, so call it while the device is idle. It raises `UnsupportedError` if no
    copy path passes, or if the one that `cuda_copy` forces does not. If `page_bytes` gives the size
    of a typical page, `auto` times the driver's paths on that size and prefers the quickest.
    """
    device, path = tensors[0].device, config.cuda_copy
    streams, timeout = config.cache_stream_number, config.copy_timeout_ms / 1000
    if path != "torch" and is_nvidia(device):
        try:
            return Device.cuda(
                device.index or 0,
                streams=streams,
                copy=path,
                timeout=timeout,
                page_bytes=page_bytes,
            )
        except UnsupportedError as error:
            if path != "auto":
                raise
            logger.warning("%s; going on with torch copies, which are slower", error)
    elif device.type == "cpu" and path != "torch":
        return Device.host()
    elif path not in copy_paths(device):
        raise UnsupportedError(
            f"cuda_copy: {path} needs an NVIDIA GPU, and {device} is none: set it to auto"
        )
    return TorchDevice(tensors, streams=streams, timeout=timeout)
