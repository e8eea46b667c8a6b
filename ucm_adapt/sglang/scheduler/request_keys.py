"""Adds to a request's `extra_key` whatever shapes its KV besides its tokens.

SGLang keeps a separate radix tree for each pair of `extra_key` and salt, and starts the chain of
page hashes from that pair. So a digest of a LoRA adapter's weights in the key keeps the adapter's
pages apart. A request whose KV we cannot key gets a bypass mark, and its pages are never saved.

The tree keeps nothing of a request but that pair, so the seed of its chunks is derived from it too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from ucm_adapt.keys import digest
from ucm_adapt.model.adapters import adapter_digest, tensors_digest
from ucm_adapt.model.fingerprint import digest_tensor
from ucm_adapt.sglang.storage.chunking import Seed

if TYPE_CHECKING:
    import torch
    from sglang.srt.lora.lora import LoRAAdapter
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.session.session_controller import Session

_PREFIX = "ucm:"
BYPASS = f"{_PREFIX}bypass"
_ADAPTER = f"{_PREFIX}adapter:"


class _Digests(NamedTuple):
    """The two digests of a LoRA adapter."""

    in_key: str  # SGLang's page hashes cover it, so it must stay as it is for format 1 to be found.
    in_seed: bytes  # This one is the same under every engine.


_checkpoint_digests: WeakKeyDictionary[LoRAAdapter, bytes] = WeakKeyDictionary()
_adapter_digests: WeakKeyDictionary[LoRAAdapter, _Digests] = WeakKeyDictionary()
# The `extra_key` and salt of each session's first turn.
_first_keys: WeakKeyDictionary[Session, tuple[str, str | None]] = WeakKeyDictionary()
_bypassing_sessions: WeakSet[Session] = WeakSet()


def stamp(scheduler: Scheduler, request: Req, secret: str, opts_out: bool = False) -> None:
    """Rewrites `request.extra_key`. Call this exactly once for each request.

    A request bypasses the store if it `opts_out`, and also if its client has put our prefix in the
    key, which could imitate an adapter's digest. The bypass mark ends with this server's `secret`.
    A server without the patches saves pages under any key, and the secret keeps a request that
    bypasses the store from finding those pages.
    """
    key: str = request.extra_key or ""
    bypasses = opts_out or _PREFIX in key or _has_unkeyed_inputs(request)
    if request.lora_id is not None:
        # SGLang has put the adapter's id in the key. That id is random, or comes from the adapter's
        # name and path, so it is replaced by a digest of the adapter's weights.
        adapter = scheduler.tp_worker.model_runner.lora_manager.loras.get(request.lora_id)
        before, found, after = key.rpartition(request.lora_id)
        if adapter is not None and adapter in _checkpoint_digests and found:
            digests = _digests_of(adapter, scheduler.model_config.dtype)
            key = f"{before}{after}{_ADAPTER}{digests.in_key}"
        else:
            bypasses = True
    if request.session is not None:
        bypasses = _session_bypasses(request.session, (key, request.cache_salt), bypasses)
    if bypasses:
        key += f"{BYPASS}:{secret}"
    if key:
        request.extra_key = key


def bypasses(extra_key: str | None) -> bool:
    """Whether the key has the bypass mark. Such pages are never saved, and so never found."""
    return BYPASS in (extra_key or "")


def seed_of(extra_key: str | None, salt: str | None) -> Seed:
    """Returns the seed of the chunks of a request that `stamp` has seen.

    With no `extra_key` of the client's, it is the seed that the same request has under vLLM.
    """
    clients, _, in_key = (extra_key or "").partition(_ADAPTER)
    adapters = {digests.in_key: digests.in_seed for digests in _adapter_digests.values()}
    if in_key and in_key not in adapters:  # the adapter is unloaded, or a bypass mark follows
        clients = extra_key or ""
    adapter = adapters.get(in_key, b"")
    if clients:
        adapter = digest(b"sglang extra_key", ascii(clients).encode(), adapter)
    return Seed(salt, adapter)


def record_checkpoint(adapter: LoRAAdapter) -> None:
    """Hashes the tensors that SGLang has read for `adapter`, before it renames and stacks them."""
    tensors = {name: tensor for table in _tables(adapter) for name, tensor in table.items()}
    _checkpoint_digests[adapter] = tensors_digest(tensors)


def seed(key: RadixKey) -> bytes | None:
    """Returns the hash that a chain starts from, for releases that hash the tokens alone.

    A request with neither a salt nor an `extra_key` has no seed, and keeps SGLang's own hashes.
    """
    parts = key.extra_key, key.cache_salt
    return None if parts == (None, None) else digest(b"sglang seed", ascii(parts).encode())


def _session_bypasses(session: Session, key: tuple[str, str | None], turn_bypasses: bool) -> bool:
    """Whether this turn of a session bypasses the store.

    A turn contains the tokens of the earlier turns, so once one turn has bypassed the store, all
    later turns do. A streaming session also keeps the earlier turns' KV, whatever adapter or key
    they had. So it bypasses the store from the first turn whose `key` differs from its first.
    """
    if turn_bypasses or (_first_keys.setdefault(session, key) != key and session.streaming):
        _bypassing_sessions.add(session)
    return session in _bypassing_sessions


def _has_unkeyed_inputs(request: Req) -> bool:
    """Whether the request has an input that shapes its KV, and that its tokens do not identify.

    An image's placeholder tokens hold only 30 bits of its hash, and other inputs have no tokens.
    """
    inputs = (
        request.multimodal_inputs,
        request.input_embeds,
        request.positional_embed_overrides,
        request.token_type_ids,
        request.multi_item_delimiter_indices,
    )
    return any(each is not None for each in inputs)


def _digests_of(adapter: LoRAAdapter, dtype: torch.dtype) -> _Digests:
    if adapter not in _adapter_digests:
        fields = [repr(adapter.scaling).encode()]
        for index, table in enumerate(_tables(adapter)):
            for name, tensor in sorted(table.items()):
                fields += [f"{index} {name}".encode(), digest_tensor(tensor)]
        in_seed = adapter_digest(_checkpoint_digests[adapter], adapter.scaling, dtype)
        _adapter_digests[adapter] = _Digests(digest(*fields).hex(), in_seed)
    return _adapter_digests[adapter]


def _tables(adapter: LoRAAdapter) -> list[dict[str, torch.Tensor]]:
    by_layer = [layer.weights for layer in adapter.layers]
    return [*by_layer, adapter.embedding_layers, adapter.added_tokens_embeddings]
