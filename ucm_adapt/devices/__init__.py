"""Finds a way to copy between the store and torch tensors, on whatever device they lie."""

from ucm_adapt.devices.selection import copy_paths, open_device
from ucm_adapt.devices.torch_device import TorchDevice, current_stream

__all__ = ["TorchDevice", "copy_paths", "current_stream", "open_device"]
