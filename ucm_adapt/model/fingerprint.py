"""Fingerprints the weights that a worker has really loaded, whatever their path or name.

The fingerprint is part of the namespace, so a fine-tune never gets the KV of its base model. The
bytes that are hashed here are therefore part of the stored format: if they change, every existing
store goes cold.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.keys import digest
from ucm_adapt.log import logger
from ucm_adapt.model import samples
from ucm_adapt.model.hidden_weights import (
    HiddenWeights,
    HiddenWeightSearch,
    attached_tensors,
    plain_tensors,
)
from ucm_adapt.model.loading import LoadingRecord, record_of
from ucm_adapt.model.samples import UnreadableError


def fingerprint_model(
    model: torch.nn.Module,
    except_at: Collection[int] = (),
    *,
    real_values: Mapping[int, Callable[[], torch.Tensor]] | None = None,
    checkpoint_names: Callable[[], Collection[str]] = tuple,
) -> str:
    """Returns a digest of samples of every weight, or raises if some weight cannot be covered.

    For most models the weights are the entries of `state_dict`, which include quantisation scales.
    A weight that has left `state_dict` is read where it is now. If it cannot be read at all, the
    samples that were taken from the checkpoint during loading are used in its place.

    `except_at` has the addresses (`data_ptr`) of tensors to leave out. `real_values` maps the `id`
    of a parameter that is only a placeholder to a function that returns its real tensor.
    `checkpoint_names` lists the checkpoint's tensors; it is called only if the model's loading was
    not recorded.
    """
    record, state = record_of(model), model.state_dict(keep_vars=True)
    recorded_names = record.checkpoint if record else None
    checkpoint_kinds = functools.cache(
        lambda: set(map(_kind, recorded_names or checkpoint_names()))
    )
    search = HiddenWeightSearch(model, state, record)
    fields: list[bytes] = []
    unreadable: list[str] = []
    for name, entry in sorted(state.items()):
        if not isinstance(entry, torch.Tensor):
            tensors = search.tensors_in(entry)
        elif real_values and id(entry) in real_values:
            tensors = [real_values[id(entry)]()]
        elif except_at and entry.data_ptr() in except_at:
            continue
        elif _may_be_uninitialised(name, entry) and not _was_loaded(name, checkpoint_kinds()):
            tensors = [torch.zeros_like(entry)]
        else:
            tensors = [*plain_tensors(entry), *attached_tensors(entry)]
        fields += _digests(name, tensors, unreadable)

    hidden = list(search.layers())
    checkpoint = record.checkpoint_digest() if record else None
    for layer in hidden:
        fields += _hidden_digests(
            layer, search, except_at, unreadable, has_checkpoint=checkpoint is not None
        )
    # The checkpoint's digest is added only where it is needed, so that an ordinary model has the
    # same fingerprint whether or not its loading was recorded.
    if checkpoint is not None and (hidden or unreadable):
        fields.append(checkpoint)
    elif unreadable:
        raise UnsupportedError(f"cannot fingerprint {unreadable[0]}. {_why_no_checkpoint(record)}")
    return digest(*fields).hex()


def log_fingerprint_sources(model: torch.nn.Module) -> None:
    """Logs what the fingerprint covers besides `state_dict`. Call it once, at start-up."""
    record = record_of(model)
    checkpoint = record.checkpoint_digest() if record else None
    if record and checkpoint:
        count = len(record.checkpoint)
        logger.info("checkpoint %s: sampled %d tensors as they loaded", checkpoint[:8].hex(), count)
    hidden = list(HiddenWeightSearch(model, model.state_dict(keep_vars=True), record).layers())
    if not hidden:
        return
    names = ", ".join(dict.fromkeys([*hidden[0].missing, *hidden[0].attributes]))
    where = f"layers with weights outside state_dict: {len(hidden)}, such as {hidden[0].layer}"
    if checkpoint:
        logger.info("%s (%s); the checkpoint's samples cover them", where, names)
    else:
        logger.warning(
            "%s (%s). All that they hold is fingerprinted, so scratch space among it would keep "
            "this server from sharing. %s",
            *(where, names, _why_no_checkpoint(record)),
        )


def digest_tensor(tensor: torch.Tensor | None) -> bytes:
    """Hashes every element of a tensor. This suits small weights, such as a LoRA adapter's."""
    if tensor is None:
        return b""
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)}".encode() + hashlib.sha256(data).digest()


def _digests(name: str, tensors: Iterable[torch.Tensor], unreadable: list[str]) -> Iterator[bytes]:
    """Yields a digest for each tensor that can be read, and lists the others in `unreadable`."""
    for tensor in tensors:
        try:
            sample = samples.scattered(tensor)
        except UnreadableError as error:
            unreadable.append(f"the weight {name}: {error}")
        else:
            yield digest(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), sample)


def _hidden_digests(
    hidden: HiddenWeights,
    search: HiddenWeightSearch,
    except_at: Collection[int],
    unreadable: list[str],
    *,
    has_checkpoint: bool,
) -> list[bytes]:
    """Returns the digests of one layer's weights outside `state_dict`.

    With the checkpoint's samples to rely on, only attributes that are known to be weights are read.
    Without them, any tensor of the layer could be a weight, so all are read.
    """
    numbers = {name: value for name, value in hidden.attributes.items() if isinstance(value, float)}
    if has_checkpoint:
        tensors = search.tensors_in(hidden.attributes)
    else:
        tensors = search.all_tensors_of(hidden)
    if not search.can_hold_missing(tensors, hidden):
        unreadable.append(
            f"the weights of {hidden.layer}: its kernel has packed them out of reach, so this "
            "model could not be told from a fine-tune of it"
        )
    kept = (tensor for tensor in tensors if tensor.data_ptr() not in except_at)
    return [repr(numbers).encode(), *_digests(hidden.layer, kept, unreadable)]


def _may_be_uninitialised(name: str, parameter: torch.Tensor) -> bool:
    """Whether a parameter's values could differ at each start, because nothing has set them.

    vLLM sets `retired` on a parameter that no kernel reads, and that a checkpoint need not fill.
    An unfilled input scale of a linear layer holds NaN, which is the same at each start. The
    unfilled input scales of experts hold whatever was in that memory before.
    """
    is_retired = getattr(parameter, "retired", False)
    return is_retired and not (name.endswith(".input_scale") and bool(parameter.isnan().all()))


def _was_loaded(name: str, checkpoint_kinds: Collection[tuple[str, str]]) -> bool:
    """Whether the checkpoint has a tensor for the parameter.

    If the checkpoint's names are unknown, we assume that it lacks the input scales, which are the
    only retired parameters that checkpoints ever lack.
    """
    return _kind(name) in checkpoint_kinds if checkpoint_kinds else "input_scale" not in name


def _kind(name: str) -> tuple[str, str]:
    """Reduces a name to the part that a parameter and its tensors in the checkpoint have in common.

    The engine's `layers.3.experts.w2_input_scale` and the checkpoint's
    `layers.3.experts.0.down_proj.input_scale` both give `(".3.", "input_scale")`. The layer's
    number is kept for experts, since a checkpoint can quantise each layer's in another way.
    """
    last = name.rpartition(".")[2]
    is_experts = re.match(r"w\d+_", last) or re.search(r"\.experts\.(?!.*shared)", name)
    layer = re.search(r"\.\d+\.", name) if is_experts else None
    return layer[0] if layer else "", re.sub(r"^w\d+_|_\d+$", "", last)


def _why_no_checkpoint(record: LoadingRecord | None) -> str:
    if record is None:
        return (
            "With ENABLE_UCM_PATCH=1 and a usual --load-format, the checkpoint is sampled instead"
        )
    reason = record.incomplete_reason or "this --load-format gives the model no tensors by name"
    return f"The checkpoint cannot stand in for them, since {reason}"
