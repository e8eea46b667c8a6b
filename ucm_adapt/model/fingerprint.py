"""A fingerprint of the weights that a worker really loaded, whatever their path or name."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.keys import digest
from ucm_adapt.log import logger
from ucm_adapt.model import samples
from ucm_adapt.model.hidden_weights import Hidden, Search, carried_by, plain_tensors
from ucm_adapt.model.loading import Loading, loading_of
from ucm_adapt.model.samples import SAMPLES, UnreadableError

__all__ = ["SAMPLES", "fingerprint", "log_accounts", "samples_of_each", "whole"]


def fingerprint(
    model: torch.nn.Module,
    except_at: Collection[int] = (),
    *,
    real_values: Mapping[int, Callable[[], torch.Tensor]] | None = None,
    checkpoint_names: Callable[[], Collection[str]] = tuple,
) -> str:
    """Covers every weight, or raises. For most models that is `state_dict`, scales included.

    Weights that have left it are read where they are now, and the checkpoint's tensors stand in
    for those that cannot be.

    A tensor that starts at one of the addresses in `except_at` is left out. `real_values` has
    those of the parameters that are only placeholders, by their `id`. `checkpoint_names` is
    for a model whose loading we did not watch.
    """
    loading, state = loading_of(model), model.state_dict(keep_vars=True)
    names = loading.checkpoint if loading and loading.checkpoint else None
    loaded_kinds = functools.cache(lambda: set(map(_kind, names or checkpoint_names())))
    search = Search(model, state, loading)
    fields: list[bytes] = []
    unread: list[str] = []
    for name, entry in sorted(state.items()):
        if not isinstance(entry, torch.Tensor):
            tensors = search.tensors_in(entry)
        elif real_values and id(entry) in real_values:
            tensors = [real_values[id(entry)]()]
        elif except_at and entry.data_ptr() in except_at:
            continue
        elif _may_be_uninitialised(name, entry) and not _was_loaded(name, loaded_kinds()):
            tensors = [torch.zeros_like(entry)]
        else:
            tensors = [*plain_tensors(entry), *carried_by(entry)]
        fields += _digests(name, tensors, unread)

    hidden = list(search.layers())
    checkpoint = loading.checkpoint_digest() if loading else None
    for layer in hidden:
        fields += _hidden_digests(layer, search, unread, has_checkpoint=checkpoint is not None)
    if checkpoint is not None and (hidden or unread):
        fields.append(checkpoint)
    elif unread:
        raise UnsupportedError(f"cannot fingerprint {unread[0]}. {_why_no_checkpoint(loading)}")
    return digest(*fields).hex()


def log_accounts(model: torch.nn.Module) -> None:
    """Says once, at the start, what the fingerprint rests on."""
    loading = loading_of(model)
    checkpoint = loading.checkpoint_digest() if loading else None
    if loading and checkpoint:
        count = len(loading.checkpoint)
        logger.info("checkpoint %s: sampled %d tensors as they loaded", checkpoint[:8].hex(), count)
    hidden = list(Search(model, model.state_dict(keep_vars=True), loading).layers())
    if not hidden:
        return
    names = ", ".join(dict.fromkeys([*hidden[0].gone, *hidden[0].held]))
    where = f"layers with weights outside state_dict: {len(hidden)}, such as {hidden[0].layer}"
    if checkpoint:
        logger.info("%s (%s); the checkpoint's samples cover them", where, names)
    else:
        logger.warning(
            "%s (%s). All that they hold is fingerprinted, so scratch space among it would keep "
            "this server from sharing. %s",
            *(where, names, _why_no_checkpoint(loading)),
        )


def samples_of_each(experts: torch.Tensor | Sequence[torch.Tensor]) -> list[bytes]:
    """The same elements of each expert. vLLM has a matrix with a row for each; Ascend, a list."""
    if isinstance(experts, torch.Tensor):
        return samples.of_each_row(experts)
    return [samples.scattered(expert) for expert in experts]


def whole(tensor: torch.Tensor | None) -> bytes:
    """A digest of every element, for something as small as an adapter."""
    if tensor is None:
        return b""
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)}".encode() + hashlib.sha256(data).digest()


def _digests(name: str, tensors: Iterable[torch.Tensor], unread: list[str]) -> Iterator[bytes]:
    for tensor in tensors:
        try:
            sample = samples.scattered(tensor)
        except UnreadableError as error:
            unread.append(f"the weight {name}: {error}")
        else:
            yield digest(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), sample)


def _hidden_digests(
    hidden: Hidden, search: Search, unread: list[str], *, has_checkpoint: bool
) -> list[bytes]:
    numbers = {name: value for name, value in hidden.held.items() if isinstance(value, float)}
    tensors = search.tensors_in(hidden.held) if has_checkpoint else search.all_tensors_of(hidden)
    if not search.could_be(tensors, hidden):
        unread.append(
            f"the weights of {hidden.layer}: its kernel has packed them out of reach, so this "
            "model could not be told from a fine-tune of it"
        )
    return [repr(numbers).encode(), *_digests(hidden.layer, tensors, unread)]


def _may_be_uninitialised(name: str, parameter: torch.Tensor) -> bool:
    """vLLM marks a parameter that no kernel reads, and which a checkpoint need not fill.

    A linear layer's input scale then holds NaN. Those of experts hold whatever the memory had.
    """
    is_retired = getattr(parameter, "retired", False)
    return is_retired and not (name.endswith(".input_scale") and bool(parameter.isnan().all()))


def _was_loaded(name: str, kinds: Collection[tuple[str, str]]) -> bool:
    """Where the checkpoint's names are unknown, input scales are all that one ever lacks."""
    return _kind(name) in kinds if kinds else "input_scale" not in name


def _kind(name: str) -> tuple[str, str]:
    """Equal for `layers.3.experts.w2_input_scale` and `layers.3.experts.0.down_proj.input_scale`.

    Experts are told by their layer, since a checkpoint can quantise each layer in its own way.
    """
    last = name.rpartition(".")[2]
    is_experts = re.match(r"w\d+_", last) or re.search(r"\.experts\.(?!.*shared)", name)
    layer = re.search(r"\.\d+\.", name) if is_experts else None
    return layer[0] if layer else "", re.sub(r"^w\d+_|_\d+$", "", last)


def _why_no_checkpoint(loading: Loading | None) -> str:
    if loading is None:
        return (
            "With ENABLE_UCM_PATCH=1 and a usual --load-format, the checkpoint is sampled instead"
        )
    gap = loading.gap or "this --load-format gives the model no tensors by name"
    return f"The checkpoint cannot stand in for them, since {gap}"
