"""Finds *hidden weights*: those that a model runs with, but that its `state_dict` does not have.

For example, a quantisation kernel can repack a layer's matrix into an object of its own, and delete
the parameter. A fingerprint of `state_dict` alone would then be the same for every fine-tune.

A layer also holds tensors that are not weights, such as reordered copies, rotary tables and scratch
space. Fingerprinting those would needlessly change a server's namespace. So each rule here looks
for evidence that a weight has left `state_dict`.
"""

from __future__ import annotations

import math
import re
import types
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch

from ucm_adapt.model import samples
from ucm_adapt.model.loading import LoadingRecord
from ucm_adapt.model.samples import has_bytes

# The engines' names for a linear or expert layer's matrices, and for what scales or shifts them.
_MATRIX = re.compile(r"(w\d+_)?q?weight(_packed)?")
_WEIGHT = re.compile(rf"{_MATRIX.pattern}|(w\d+_)?(weight_scale(_inv|_2)?|scales|bias)")
# The names of tensors that go with a matrix, but cannot be the matrix itself.
_AUXILIARY = re.compile("scale|alpha|bias|zero|idx|indices|shape|workspace")
# Engines delete these parameters when no kernel reads them, or after copying them into another
# entry of `state_dict`. So their absence is no evidence of a hidden weight.
_DROPPED = re.compile(r"(^|_)(k|v|q|prob|input)_scale|g_idx|zero|shape")
# Old checkpoints have these tables, but every engine computes its own.
_COMPUTED = re.compile(r"(inv_freq|_cached|position_ids|masked_bias|(attn|attention)\.bias)$")
# A layer that has a `quant_method` and one of these attributes must have a weight matrix.
_MATRIX_LAYER_ATTRIBUTES = ("input_size", "embedding_dim", "num_experts", "global_num_experts")
# A layer has some of these attributes. Their product is a lower bound on the number of elements in
# the layer's matrices on one rank.
_MATRIX_DIMENSIONS = (
    *("input_size_per_partition", "output_size_per_partition"),
    *("hidden_size", "intermediate_size_per_partition"),
)
# Quantising float32 to 4 bits leaves an eighth of a weight's bytes. So new parameters with less
# than a tenth of the missing ones' bytes cannot be their repacked form.
_GREATEST_SHRINKAGE = 10
# How many attributes deep the search goes. That is enough to reach
# `quant_method.w13_precision_config.weight_scale.storage.data`.
_DEPTH = 6
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


class HiddenWeights(NamedTuple):
    """One layer's weights outside `state_dict`."""

    layer: str
    module: torch.nn.Module
    attributes: dict[str, object]  # The module's attributes that are known to be weights.
    missing: list[str]  # Parameters that have left `state_dict`, for an attribute or elsewhere.


class HiddenWeightSearch:
    """Searches one model, given its `state_dict` and, if there is one, its loading record."""

    def __init__(
        self, model: torch.nn.Module, state: Mapping[str, object], record: LoadingRecord | None
    ) -> None:
        self._model = model
        self._modules = set(model.modules())
        self._declared = record.declared if record else {}
        tensors = (each for each in state.values() if isinstance(each, torch.Tensor))
        self._storages = {_storage(tensor) for tensor in tensors if has_bytes(tensor)}
        # The names in the checkpoint for which `state_dict` has no tensor.
        self._unmatched = _suffixes(record.checkpoint if record else ()) - _suffixes(state)

    def layers(self) -> Iterator[HiddenWeights]:
        """Yields each layer that has hidden weights."""
        for layer, module in self._model.named_modules():
            if type(module).__name__ == "StageMissingLayer":
                continue  # This is vLLM's placeholder for a part that this rank never runs.
            attributes = {
                name: value
                for name, value in _unsaved_attributes(module).items()
                if self._is_weight(module, f"{layer}.{name.lstrip('_')}", value)
            }
            missing = self._missing_parameters(module)
            if not missing and _lacks_its_matrix(module):
                missing = ["weight"]
            if missing or attributes:
                yield HiddenWeights(layer or "the model", module, attributes, missing)

    def all_tensors_of(self, hidden: HiddenWeights) -> list[torch.Tensor]:
        """Returns all the layer's tensors outside `state_dict`, scratch space included."""
        attributes = _unsaved_attributes(hidden.module)
        tensors = self.tensors_in(attributes)
        if self.can_hold_missing(tensors, hidden):
            return tensors
        # A weight can be a plain view of other parameters' memory, as in DeepSeek's indexer.
        views = (attributes.get(name) for name in hidden.missing)
        return tensors + [v for v in views if isinstance(v, torch.Tensor) and has_bytes(v)]

    def can_hold_missing(self, tensors: Collection[torch.Tensor], hidden: HiddenWeights) -> bool:
        """Whether `tensors` are many and large enough to hold the layer's missing parameters.

        Each missing parameter needs a tensor, and a matrix needs at least a bit for each element.
        """
        has_each = sum(tensor.numel() > 1 for tensor in tensors) >= len(hidden.missing)
        if not any(map(_MATRIX.fullmatch, hidden.missing)):
            return has_each
        elements = math.prod(vars(hidden.module).get(name) or 1 for name in _MATRIX_DIMENSIONS)
        return has_each and 8 * sum(map(samples.size, tensors)) >= elements

    def tensors_in(self, value: object) -> list[torch.Tensor]:
        """Returns the tensors in `value` that `state_dict` lacks, in a repeatable order."""
        found = _walk(value, _DEPTH, {id(module): module for module in self._modules})
        return [tensor for tensor in found if _storage(tensor) not in self._storages]

    def _is_weight(self, module: torch.nn.Module, path: str, value: object) -> bool:
        """Whether an attribute that is not in `state_dict` holds a weight. `path` is its name."""
        name = path.rpartition(".")[2]
        # Many layers have a `scale` that has nothing to do with a checkpoint's tensor of that name.
        is_in_checkpoint = not self._unmatched.isdisjoint(_suffixes([path]) - {"scale"})
        if is_in_checkpoint and not (_COMPUTED.search(path) or _DROPPED.search(name)):
            return isinstance(value, float) or bool(self.tensors_in(value))
        if _WEIGHT.fullmatch(name) and _has_kernel(module):
            # NVFP4 experts can keep the reciprocal of a parameter under this name.
            is_derived = name.replace("scale_2", "global_scale") in module._parameters
            return not is_derived and bool(self.tensors_in(value))
        return any(map(self._is_unregistered_layer, _members(value)))

    def _is_unregistered_layer(self, value: object) -> bool:
        """Whether `value` is a module that torch does not know of, as in a plain Python list."""
        is_outside = isinstance(value, torch.nn.Module) and value not in self._modules
        return is_outside and bool(self.tensors_in(list(value.parameters())))  # type: ignore[attr-defined]

    def _missing_parameters(self, module: torch.nn.Module) -> list[str]:
        """Names the parameters that the module has lost, unless it repacked or renamed them."""
        sizes = _own_state_bytes(module)
        kept = {name: size for name, size in sizes.items() if size}
        if (declared := self._declared.get(module)) is not None:
            had = {name: size for name, size in declared.items() if size}
            missing = [name for name in had if name not in kept and not _DROPPED.search(name)]
            gained = sum(size for name, size in kept.items() if name not in had)
            is_repacked = gained * _GREATEST_SHRINKAGE >= sum(had[name] for name in missing)
            return [] if is_repacked else missing
        # The model was not recorded as it was built, so names are the only evidence.
        others = [name for name in kept if not _AUXILIARY.search(name)]
        if not all(map(_MATRIX.fullmatch, others)):
            return []  # The kernel has repacked the matrix into a parameter of another name.
        emptied = [name for name in sizes if name not in kept and not name.endswith("bias")]
        return [name for name in emptied if _WEIGHT.fullmatch(name)]


def _has_kernel(module: torch.nn.Module) -> bool:
    """Avoids `hasattr`, since a wrapper can forward the attributes of the layer inside it."""
    return "quant_method" in vars(module) or "quant_method" in module._modules


def _lacks_its_matrix(module: torch.nn.Module) -> bool:
    """Whether the module multiplies by a matrix, but has nothing in `state_dict` that is one."""
    multiplies = _has_kernel(module) and any(hasattr(module, s) for s in _MATRIX_LAYER_ATTRIBUTES)
    return multiplies and not any(
        size and not _AUXILIARY.search(name)
        for part in module.modules()
        for name, size in _own_state_bytes(part).items()
    )


def _own_state_bytes(module: torch.nn.Module) -> dict[str, int]:
    """The size of each `state_dict` entry of the module itself, without those of its children."""
    buffers = {
        name: buffer
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    }
    return {
        name: sum(map(samples.size, (tensor, *attached_tensors(tensor))))
        for name, tensor in (module._parameters | buffers).items()
        if tensor is not None
    }


def attached_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensors in a parameter's attributes: bitsandbytes' scales, or its own shards."""
    attributes = ("bnb_quant_state", "partitions", "data_container")
    return list(_walk([getattr(tensor, name, None) for name in attributes], _DEPTH, {}))


def _unsaved_attributes(module: torch.nn.Module) -> dict[str, object]:
    """Returns the module's plain attributes and non-persistent buffers, by name."""
    plain = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
    unsaved = sorted(module._non_persistent_buffers_set & module._buffers.keys())
    return plain | {name: module._buffers[name] for name in unsaved}


def _members(value: object) -> Collection[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else [value]


def _walk(value: object, depth: int, seen: dict[int, object]) -> Iterator[torch.Tensor]:
    """Yields each tensor that is at most `depth` references away from `value`, once."""
    if id(value) in seen or isinstance(value, (type, types.ModuleType)):
        return
    seen[id(value)] = value  # The reference keeps another object from getting the same id.
    if isinstance(value, torch.Tensor):
        yield from filter(has_bytes, plain_tensors(value))
    elif depth:
        for part in _referents(value):
            yield from _walk(part, depth - 1, seen)


def _referents(value: object) -> Collection[object]:
    """Returns a container's items, a function's captured values, or an object's attributes."""
    if isinstance(value, (dict, list, tuple)):
        return list(_members(value))
    if isinstance(value, types.FunctionType):
        cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
        return [*(cell.cell_contents for cell in cells), *(value.__defaults__ or ())]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots]


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensors inside a wrapper subclass, such as torchao's, or the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [plain for name in names for plain in plain_tensors(getattr(tensor, name))]


def _storage(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _suffixes(names: Collection[str]) -> set[str]:
    """Returns each name's last one and two parts, since engines rename what comes before them.

    `model.norm.weight` gives `weight` and `norm.weight`.
    """
    return {".".join(name.split(".")[-parts:]) for name in names for parts in (1, 2)}
