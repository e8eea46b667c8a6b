"""Gives large tensors a shape but no memory, and keeps small ones on the CPU.

Large tensors go to torch's meta device. That would not do for all, because a layer's constructor
reads the values of some small ones, such as its scales and its map of experts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ucm_adapt.tools.doctor.model.simulation.stand_ins import StandIn
from ucm_adapt.tools.doctor.model.simulation.steps import wrap

_SMALL_BYTES = 256 << 10
# A meta tensor's address is 0, which our store rejects. Nothing can be mapped at this one.
_NOWHERE = 1 << 60
_META = {"device": "meta"}
_FACTORIES = {
    *("arange", "empty", "empty_strided", "eye", "full", "ones", "rand", "randint", "randn"),
    *("zeros", "new_empty", "new_full", "new_ones", "new_zeros"),
}


def allocate_only_small() -> None:
    # `with torch.device(...)` adds its device to a call after every other mode has seen the call.
    wrap("torch.utils._device:DeviceContext.__init__", lambda init, mode, _: init(mode, "cpu"))
    _Placement().__enter__()


class _Placement(TorchFunctionMode):  # type: ignore[misc]
    """Runs a call on the meta device if it has an argument there, or would make a large tensor."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = function.__name__
        if function == torch.Tensor.device.__get__:
            # Engines require that tensors which belong together are on one device.
            return torch.device("cpu")
        if name == "__get__" or function is torch.device:
            return function(*args, **(kwargs or {}))
        if name in ("cuda", "cpu", "pin_memory"):
            return args[0]
        if name == "data_ptr" and args[0].is_meta:
            return _NOWHERE + function(*args)
        if name == "numpy" and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).expand(args[0].shape).numpy()
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if name == "tensor":  # It would take a stand-in for a sequence.
            args = tree_map_only(StandIn, int, args)
        device = "cpu"
        if any(map(_is_meta, tree_leaves((args, kwargs)))) or (
            name in _FACTORIES and function(*args, **kwargs | _META).nbytes > _SMALL_BYTES
        ):
            device = "meta"
            args, kwargs = tree_map(_without_memory, (args, kwargs))
        if name in _FACTORIES or "device" in kwargs:
            kwargs = {**kwargs, "device": device}
        if name == "to" and len(args) > 1 and isinstance(args[1], (torch.device, str, int)):
            args = (args[0], device, *args[2:])
        return function(*args, **kwargs)


def _is_meta(value: object) -> bool:
    if isinstance(value, (torch.Tensor, torch.UntypedStorage)):
        value = value.device
    return isinstance(value, (torch.device, str)) and str(value) == "meta"


def _without_memory(value: object) -> object:
    return value.to("meta") if isinstance(value, torch.Tensor) else value
