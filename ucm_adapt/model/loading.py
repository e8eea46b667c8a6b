"""Records a model's parameters as it is built, and samples its checkpoint as it is loaded.

Loading is the last time that all the weights can be read. Afterwards the engine shards, fuses and
repacks them, and some kernels move them into memory that Python cannot reach.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ucm_adapt.keys import digest
from ucm_adapt.model import samples


@dataclass
class LoadingRecord:
    """What was recorded while one model was built and loaded."""

    # For each module, the size in bytes of each of its own parameters, before any was loaded.
    declared: Mapping[torch.nn.Module, Mapping[str, int]]
    # A digest of each tensor that this rank read from the checkpoint, by its name there. The digest
    # is the same at every parallel size, though a rank may skip other ranks' tensors.
    checkpoint: dict[str, bytes] = field(default_factory=dict)
    # Why `checkpoint` lacks some of the weights, as the end of a sentence, or None if it has all.
    incomplete_reason: str | None = None
    is_loaded: bool = False  # Whether a call of `load_weights` has returned.

    def checkpoint_digest(self) -> bytes | None:
        """Combines the tensors' digests. Returns None unless every loaded weight was sampled."""
        if self.incomplete_reason is not None or not self.checkpoint:
            return None
        return digest(*(self.checkpoint[name] for name in sorted(self.checkpoint)))

    def add_weight(self, weight: object) -> None:
        """Samples one `(name, tensor)` pair. This runs in the engine's loader, and never raises."""
        match weight:
            # vLLM plans a live weight update by passing meta tensors through `load_weights`, and
            # takes any use of one for the model's own. So a meta tensor must not be touched.
            case (str(name), torch.Tensor(is_meta=True)):
                if not self.is_loaded:
                    self.incomplete_reason = f"its tensor {name} had no values"
            case (str(name), torch.Tensor() as tensor):
                header = f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode()
                try:
                    self.checkpoint[name] = digest(header, samples.in_runs(tensor))
                except samples.UnreadableError as error:
                    self.incomplete_reason = f"its tensor {name} could not be read ({error})"
            case _:
                self.incomplete_reason = "its loader does not give names and tensors"


_records: WeakKeyDictionary[torch.nn.Module, LoadingRecord] = WeakKeyDictionary()


def record_of(model: torch.nn.Module) -> LoadingRecord | None:
    """Returns None for a model that was not built through `watch`, as without the patches."""
    return _records.get(model)


def watch(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Builds a model, and wraps its `load_weights` to sample every tensor that it is given."""
    with _ZerosForEmpty():
        model = build()
    declared = {module: _parameter_bytes(module) for module in model.modules()}
    record = _records[model] = LoadingRecord(WeakKeyDictionary(declared))
    if (load := getattr(model, "load_weights", None)) is not None:
        model.load_weights = _recording(load, record)
    return model


def _parameter_bytes(module: torch.nn.Module) -> dict[str, int]:
    return {name: samples.size(each) for name, each in module.named_parameters(recurse=False)}


def _recording(load: Callable[..., Any], record: LoadingRecord) -> Callable[..., Any]:
    def recording_each(weights: Iterable[object]) -> Iterator[object]:
        for weight in weights:
            record.add_weight(weight)
            yield weight

    @functools.wraps(load)
    def load_weights(weights: Iterable[object], *args: Any, **kwargs: Any) -> Any:
        if isinstance(weights, Collection):  # The model may need a list, not an iterator.
            for weight in weights:
                record.add_weight(weight)
        else:
            weights = recording_each(weights)
        result = load(weights, *args, **kwargs)
        record.is_loaded = True
        return result

    # SGLang reads attributes of the model's own method through `load_weights.__func__`.
    vars(load_weights)["__func__"] = getattr(load, "__func__", load)
    return load_weights


class _ZerosForEmpty(torch.overrides.TorchFunctionMode):
    """Makes `torch.empty` and `torch.empty_like` return zeros.

    A parameter that the checkpoint does not fill would otherwise keep whatever was in its memory,
    and give each start another fingerprint.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like) and samples.has_bytes(result):
            # The storage is filled as bytes, since torch has no `fill_` for its narrowest dtypes.
            result.untyped_storage().fill_(0)
        return result
