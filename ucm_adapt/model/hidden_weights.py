"""Finds the weights that a model runs with, and that its `state_dict` does not have.

A layer also holds tensors that are no weights: copies in another order, rotary tables, scratch
space. Counting those would change a sound server's namespace, so each rule here asks for evidence
that a weight has left.
"""

from __future__ import annotations

import math
import re
import types
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch

from ucm_adapt.model import samples
from ucm_adapt.model.loading import Loading
from ucm_adapt.model.samples import has_bytes

# The engines' names for a linear or expert layer's matrices, and for what scales or shifts them.
_MATRIX = re.compile(r"(w\d+_)?q?weight(_packed)?")
_WEIGHT = re.compile(rf"{_MATRIX.pattern}|(w\d+_)?(weight_scale(_inv|_2)?|scales|bias)")
_AUXILIARY = re.compile("scale|alpha|bias|zero|idx|indices|shape|workspace")
# Engines drop these when no kernel reads them, or once they have copied them where we look.
_DROPPED = re.compile(r"(^|_)(k|v|q|prob|input)_scale|g_idx|zero|shape")
# Old checkpoints have these tables, which every engine computes for itself.
_COMPUTED = re.compile(r"(inv_freq|_cached|position_ids|masked_bias|(attn|attention)\.bias)$")
# A layer with one of these and a `quant_method` multiplies by a matrix.
_MATRIX_SIZES = ("input_size", "embedding_dim", "num_experts", "global_num_experts")
# Those of these that a layer has multiply to no more than the elements of its matrices on a rank.
_MATRIX_SIDES = (
    *("input_size_per_partition", "output_size_per_partition"),
    *("hidden_size", "intermediate_size_per_partition"),
)
# Quantising float32 to 4 bits leaves an eighth of a weight's bytes. A tenth cannot be all of it.
_GREATEST_SHRINKAGE = 10
# Enough for `quant_method.w13_precision_config.weight_scale.storage.data`.
_DEPTH = 6
_MODULE_MACHINERY = frozenset(vars(torch.nn.Module()))


class Hidden(NamedTuple):
    """One layer's weights outside `state_dict`."""

    layer: str
    module: torch.nn.Module
    held: dict[str, object]  # attributes that are known to be weights
    gone: list[str]  # parameters whose bytes have left, to one of those or to anywhere else


class Search:
    def __init__(
        self, model: torch.nn.Module, state: Mapping[str, object], loading: Loading | None
    ) -> None:
        self._model = model
        self._modules = set(model.modules())
        self._declared = loading.declared if loading else {}
        tensors = (each for each in state.values() if isinstance(each, torch.Tensor))
        self._storages = {_storage(tensor) for tensor in tensors if has_bytes(tensor)}
        # The names in the checkpoint for which `state_dict` has no tensor.
        self._unmatched = _endings(loading.checkpoint if loading else ()) - _endings(state)

    def layers(self) -> Iterator[Hidden]:
        for layer, module in self._model.named_modules():
            if type(module).__name__ == "StageMissingLayer":
                continue  # vLLM's placeholder for a part that this rank never loads or runs
            held = {
                name: value
                for name, value in _attributes(module).items()
                if self._is_weight(module, f"{layer}.{name.lstrip('_')}", value)
            }
            gone = self._gone(module) or ["weight"] * _lacks_its_matrix(module)
            if gone or held:
                yield Hidden(layer or "the model", module, held, gone)

    def all_tensors_of(self, hidden: Hidden) -> list[torch.Tensor]:
        """Whatever the layer and its kernel hold beside `state_dict`, scratch space included."""
        return self.tensors_in(_attributes(hidden.module))

    def could_be(self, tensors: Collection[torch.Tensor], hidden: Hidden) -> bool:
        """Whether these are enough to be what the layer has lost, at one bit for each element."""
        has_each = sum(tensor.numel() > 1 for tensor in tensors) >= len(hidden.gone)
        if not any(map(_MATRIX.fullmatch, hidden.gone)):
            return has_each
        elements = math.prod(vars(hidden.module).get(name) or 1 for name in _MATRIX_SIDES)
        return has_each and 8 * sum(map(samples.size, tensors)) >= elements

    def tensors_in(self, value: object) -> list[torch.Tensor]:
        """Those outside `state_dict`, in an order that is the same at every start."""
        found = _walk(value, _DEPTH, {id(module): module for module in self._modules})
        return [tensor for tensor in found if _storage(tensor) not in self._storages]

    def _is_weight(self, module: torch.nn.Module, path: str, value: object) -> bool:
        name = path.rpartition(".")[2]
        # Many layers have a `scale` that has nothing to do with a checkpoint's tensor of that name.
        is_in_checkpoint = not self._unmatched.isdisjoint(_endings([path]) - {"scale"})
        if is_in_checkpoint and not (_COMPUTED.search(path) or _DROPPED.search(name)):
            return isinstance(value, float) or bool(self.tensors_in(value))
        if _WEIGHT.fullmatch(name) and _has_kernel(module):
            # NVFP4 experts can keep the reciprocal of a parameter under this name.
            is_derived = name.replace("scale_2", "global_scale") in module._parameters
            return not is_derived and bool(self.tensors_in(value))
        return any(map(self._is_unregistered_layer, _members(value)))

    def _is_unregistered_layer(self, value: object) -> bool:
        """torch does not register a module that is kept in a plain list."""
        is_outside = isinstance(value, torch.nn.Module) and value not in self._modules
        return is_outside and bool(self.tensors_in(list(value.parameters())))  # type: ignore[attr-defined]

    def _gone(self, module: torch.nn.Module) -> list[str]:
        """The parameters that the module has lost, less those that it has repacked or renamed."""
        sizes = _own_state_bytes(module)
        kept = {name: size for name, size in sizes.items() if size}
        if (declared := self._declared.get(module)) is not None:
            had = {name: size for name, size in declared.items() if size}
            gone = [name for name in had if name not in kept and not _DROPPED.search(name)]
            gained = sum(size for name, size in kept.items() if name not in had)
            is_repacked = gained * _GREATEST_SHRINKAGE >= sum(had[name] for name in gone)
            return [] if is_repacked else gone
        # Its start was not watched, so names are all the evidence that there is.
        others = [name for name in kept if not _AUXILIARY.search(name)]
        if not all(map(_MATRIX.fullmatch, others)):
            return []  # repacked under a name of the kernel's
        emptied = [name for name in sizes if name not in kept and not name.endswith("bias")]
        return [name for name in emptied if _WEIGHT.fullmatch(name)]


def _has_kernel(module: torch.nn.Module) -> bool:
    """Not by `hasattr`, since a wrapper can show the attributes of the layer inside it."""
    return "quant_method" in vars(module) or "quant_method" in module._modules


def _lacks_its_matrix(module: torch.nn.Module) -> bool:
    multiplies = _has_kernel(module) and any(hasattr(module, s) for s in _MATRIX_SIZES)
    return multiplies and not any(
        size and not _AUXILIARY.search(name)
        for part in module.modules()
        for name, size in _own_state_bytes(part).items()
    )


def _own_state_bytes(module: torch.nn.Module) -> dict[str, int]:
    buffers = {
        name: buffer
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    }
    return {
        name: sum(map(samples.size, (tensor, *carried_by(tensor))))
        for name, tensor in (module._parameters | buffers).items()
        if tensor is not None
    }


def carried_by(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a parameter keeps beside its elements: bitsandbytes' scales, or parts of itself."""
    attributes = ("bnb_quant_state", "partitions", "data_container")
    return list(_walk([getattr(tensor, name, None) for name in attributes], _DEPTH, {}))


def _attributes(module: torch.nn.Module) -> dict[str, object]:
    """All that it holds outside `state_dict`."""
    plain = {name: value for name, value in vars(module).items() if name not in _MODULE_MACHINERY}
    unsaved = sorted(module._non_persistent_buffers_set & module._buffers.keys())
    return plain | {name: module._buffers[name] for name in unsaved}


def _members(value: object) -> Collection[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else [value]


def _walk(value: object, depth: int, seen: dict[int, object]) -> Iterator[torch.Tensor]:
    if id(value) in seen or isinstance(value, (type, types.ModuleType)):
        return
    seen[id(value)] = value  # kept alive, so that no other object gets its id
    if isinstance(value, torch.Tensor):
        yield from filter(has_bytes, plain_tensors(value))
    elif depth:
        for part in _parts(value):
            yield from _walk(part, depth - 1, seen)


def _parts(value: object) -> Collection[object]:
    if isinstance(value, (dict, list, tuple)):
        return list(_members(value))
    if isinstance(value, types.FunctionType):
        cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
        return [*(cell.cell_contents for cell in cells), *(value.__defaults__ or ())]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots]


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor itself, or the ones inside it if it is a wrapper, as torchao's weights are."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [plain for name in names for plain in plain_tensors(getattr(tensor, name))]


def _storage(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _endings(names: Collection[str]) -> set[str]:
    """`norm.weight` and `weight`, for `model.norm.weight`: engines rename what comes before."""
    return {".".join(name.split(".")[-parts:]) for name in names for parts in (1, 2)}
