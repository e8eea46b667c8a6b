"""Puts into a request's `extra_key` what tells its KV from another's with the same tokens.

SGLang keeps a radix tree for each `extra_key` and salt, and starts their page hashes from both.
"""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from ucm_adapt.keys import digest
from ucm_adapt.model.fingerprint import digest_tensor

if TYPE_CHECKING:
    from sglang.srt.lora.lora import LoRAAdapter
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.session.session_controller import Session

_OURS = "ucm:"
BYPASS = f"{_OURS}bypass"

_digests: WeakKeyDictionary[LoRAAdapter, str] = WeakKeyDictionary()
_first_keys: WeakKeyDictionary[Session, tuple[str, str | None]] = WeakKeyDictionary()
_bypassing: WeakSet[Session] = WeakSet()


def stamp(scheduler: Scheduler, request: Req, secret: str, opts_out: bool = False) -> None:
    """Once for each request. A key that a client made to look like ours bypasses the store.

    The `secret` keeps a request that bypasses from what a server with no patches has saved.
    """
    key: str = request.extra_key or ""
    bypasses = opts_out or _OURS in key or _goes_beyond_its_tokens(request)
    if request.lora_id is not None:
        # An adapter's id is random, or comes from its name and path: never from its weights.
        adapter = scheduler.tp_worker.model_runner.lora_manager.loras.get(request.lora_id)
        before, found, after = key.rpartition(request.lora_id)
        if adapter is not None and found:
            key = f"{before}{after}{_OURS}adapter:{_digest(adapter)}"
        else:
            bypasses = True
    if request.session is not None:
        bypasses = _session_bypasses(request.session, (key, request.cache_salt), bypasses)
    if key := key + f"{BYPASS}:{secret}" * bypasses:
        request.extra_key = key


def bypasses(extra_key: str | None) -> bool:
    """Such pages are never saved, so nothing is ever found under their hashes."""
    return BYPASS in (extra_key or "")


def seed(key: RadixKey) -> bytes | None:
    """Where a chain of page hashes starts, for a release that would start them all alike."""
    parts = key.extra_key, key.cache_salt
    return None if parts == (None, None) else digest(b"sglang seed", ascii(parts).encode())


def _session_bypasses(session: Session, key: tuple[str, str | None], turn_bypasses: bool) -> bool:
    """A turn has the tokens of those before it, so once one has bypassed, the rest do too.

    A streaming session also keeps their KV, whatever adapter or key each of them had.
    """
    if turn_bypasses or (_first_keys.setdefault(session, key) != key and session.streaming):
        _bypassing.add(session)
    return session in _bypassing


def _goes_beyond_its_tokens(request: Req) -> bool:
    """An image's tokens hold only 30 bits of its hash, and the other inputs have no tokens."""
    inputs = (
        request.multimodal_inputs,
        request.input_embeds,
        request.positional_embed_overrides,
        request.token_type_ids,
        request.multi_item_delimiter_indices,
    )
    return any(each is not None for each in inputs)


def _digest(adapter: LoRAAdapter) -> str:
    if adapter not in _digests:
        tables = [layer.weights for layer in adapter.layers]
        tables += [adapter.embedding_layers, adapter.added_tokens_embeddings]
        fields = [repr(adapter.scaling).encode()]
        for index, table in enumerate(tables):
            for name, tensor in sorted(table.items()):
                fields += [f"{index} {name}".encode(), digest_tensor(tensor)]
        _digests[adapter] = digest(*fields).hex()
    return _digests[adapter]
