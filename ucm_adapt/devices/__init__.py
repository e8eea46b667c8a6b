"""Opens a store `Device` for torch tensors, on whatever accelerator they lie.

`selection` chooses the copy path. NVIDIA's paths are in C++, behind `ucm_adapt.store.Device.cuda`.
The other modules here are the `torch` path, which works on any accelerator. docs/devices.md is the
manual.
"""

from ucm_adapt.devices.selection import copy_paths, open_device
from ucm_adapt.devices.torch_device import TorchDevice, current_stream

__all__ = ["TorchDevice", "copy_paths", "current_stream", "open_device"]
