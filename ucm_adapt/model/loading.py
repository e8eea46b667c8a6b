"""Watches a model being built and loaded, which is the last time that all its weights are in view.

Afterwards an engine shards, fuses and repacks them, and may hand them to a kernel for good.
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
class Loading:
    """What we saw of one model."""

    # The bytes of each module's own parameters, by name, before any weight was read.
    declared: Mapping[torch.nn.Module, Mapping[str, int]]
    # A digest of each tensor that this rank read from the checkpoint, by its name there. The digest
    # is the same at every parallel size, though a rank may skip other ranks' tensors.
    checkpoint: dict[str, bytes] = field(default_factory=dict)
    gap: str | None = None  # why some of the weights are not among them
    is_loaded: bool = False

    def checkpoint_digest(self) -> bytes | None:
        """None unless every weight that the engine read has passed us."""
        if self.gap is not None or not self.checkpoint:
            return None
        return digest(*(self.checkpoint[name] for name in sorted(self.checkpoint)))

    def note(self, weight: object) -> None:
        """It must not fail, since it runs inside the engine's loader."""
        match weight:
            # vLLM plans a weight update with these, and takes any use of one for the model's own.
            case (str(name), torch.Tensor(is_meta=True)):
                if not self.is_loaded:
                    self.gap = f"its tensor {name} had no values"
            case (str(name), torch.Tensor() as tensor):
                header = f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode()
                try:
                    self.checkpoint[name] = digest(header, samples.in_runs(tensor))
                except samples.UnreadableError as error:
                    self.gap = f"its tensor {name} could not be read ({error})"
            case _:
                self.gap = "its loader does not give names and tensors"


_loadings: WeakKeyDictionary[torch.nn.Module, Loading] = WeakKeyDictionary()


def loading_of(model: torch.nn.Module) -> Loading | None:
    """None for a model that was built unwatched, as it is with no patches."""
    return _loadings.get(model)


def watch(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Builds a model, and has its `load_weights` show us every tensor that it is given."""
    with _ZerosForEmpty():
        model = build()
    declared = {module: _parameter_bytes(module) for module in model.modules()}
    loading = _loadings[model] = Loading(WeakKeyDictionary(declared))
    if (load := getattr(model, "load_weights", None)) is not None:
        model.load_weights = _noting(load, loading)
    return model


def _parameter_bytes(module: torch.nn.Module) -> dict[str, int]:
    return {name: samples.size(each) for name, each in module.named_parameters(recurse=False)}


def _noting(load: Callable[..., Any], loading: Loading) -> Callable[..., Any]:
    def one_by_one(weights: Iterable[object]) -> Iterator[object]:
        for weight in weights:
            loading.note(weight)
            yield weight

    @functools.wraps(load)
    def load_weights(weights: Iterable[object], *args: Any, **kwargs: Any) -> Any:
        if isinstance(weights, Collection):  # the model may want the list itself
            for weight in weights:
                loading.note(weight)
        else:
            weights = one_by_one(weights)
        result = load(weights, *args, **kwargs)
        loading.is_loaded = True
        return result

    # SGLang looks through this at the marks on the model's own method.
    vars(load_weights)["__func__"] = getattr(load, "__func__", load)
    return load_weights


class _ZerosForEmpty(torch.overrides.TorchFunctionMode):
    """A parameter that no checkpoint fills would otherwise give each start another fingerprint."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like) and samples.has_bytes(result):
            # As bytes, since the narrowest types have no kernel that fills them.
            result.untyped_storage().fill_(0)
        return result
