"""Finds the token from which a request's KV may not be what this server's weights would compute.

We call such KV *tainted*. It has three sources: stale embeddings from vLLM's encoder cache, a step
that ends inside a media item whose tokens attend both ways, and another connector, whose keys may
not cover the weights. All of a request's KV after a tainted token is tainted too, and vLLM's prefix
cache passes it on to other requests. We cannot prevent any of that, but we save none of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.compat.matrix import flag
from ucm_adapt.vllm.planner.inputs import LoraAdapter
from ucm_adapt.vllm.planner.lora_keys import LoraKeys
from ucm_adapt.vllm.scheduler.media import bidirectional, elsewhere
from ucm_adapt.vllm.scheduler.provenance.encoder_cache import EncoderCacheRecord
from ucm_adapt.vllm.scheduler.provenance.tainted_hashes import TaintedHashes
from ucm_adapt.vllm.scheduler.requests import lora_adapter_of
from ucm_adapt.vllm.startup import other_connectors

if TYPE_CHECKING:
    from vllm.config import LoRAConfig
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

_STALE_ITEM = (
    "vLLM's encoder cache has its media item from other weights, or from another sender; reset the "
    "encoder cache, and then the prefix cache"
)
_SPLIT_ITEM = (
    "a step ended inside a media item whose tokens attend both ways; keep items whole with "
    "--disable-chunked-mm-input, and a --max-num-batched-tokens that has room for them"
)
_OTHER_CONNECTOR = "another connector brought its KV, which may be from other weights"
_INHERITED = (
    "its hit in vLLM's prefix cache came from stale embeddings, from a media item that a step had "
    "split, or from another connector"
)


class Taint(NamedTuple):
    """Where a request's KV becomes tainted, and the reason for the log."""

    first_token: int
    reason: str


@dataclass
class _TaintedRequest:
    hashes: Sequence[bytes]  # vLLM's own `block_hashes`, which grow as the request generates
    first_token: int
    recorded_blocks: int = 0  # how many of `hashes` the `TaintedHashes` have been told of


class Provenance:
    """Follows every request, since one that bypasses us still fills vLLM's caches."""

    def __init__(self, engine: Scheduler, lora_keys: LoraKeys) -> None:
        self._engine = engine
        config = engine.vllm_config
        lora: LoRAConfig | None = config.lora_config
        self._lora_changes_encoders = lora is not None and lora.enable_tower_connector_lora
        self._has_foreign_kv = other_connectors.can_bring_foreign_kv(config.kv_transfer_config)
        self._encodes_here = not elsewhere.are_encoded_elsewhere(config)
        self._attends_both_ways: bool = config.model_config.is_mm_prefix_lm
        self._hash_block_size: int = engine.hash_block_size
        self._pool: BlockPool = engine.kv_cache_manager.block_pool
        self._groups = range(len(engine.kv_cache_manager.coordinator.single_type_managers))
        self._encoder_cache = EncoderCacheRecord(lora_keys)
        self._tainted_hashes = TaintedHashes(
            self._is_cached,
            lambda: (each.hashes for each in self._tainted_requests.values()),
            other_connectors.has_offloading(config.kv_transfer_config),
        )
        # These three are by request id.
        self._with_media: set[str] = set()
        self._tainted_requests: dict[str, _TaintedRequest] = {}
        # From a request's allocation to its first step: its local hit, and the tokens that we load.
        self._starting: dict[str, tuple[int, int]] = {}

    def on_new_request(self, request: Request) -> None:
        # If media are encoded elsewhere, every request with some bypasses us and needs no watching.
        if request.mm_features and self._encodes_here:
            self._with_media.add(request.request_id)

    def on_matched(self, request: Request, local_hit: int) -> None:
        """vLLM is about to fill the blocks after the local hit anew, so old taints there can go."""
        if self._tainted_hashes:
            first = local_hit // self._hash_block_size
            self._tainted_hashes.drop_evicted(request.block_hashes[first:])

    def on_allocated(self, request_id: str, local_hit: int, loaded_tokens: int) -> None:
        self._starting[request_id] = local_hit, loaded_tokens

    def on_step(self, step: SchedulerOutput, requests: Mapping[str, Request]) -> dict[str, Taint]:
        """Returns, by request id, the taints that are new in this step."""
        scheduled = step.num_scheduled_tokens
        for request_id, indices in step.scheduled_encoder_inputs.items():
            self._note_encoded(requests[request_id], indices)
        new: dict[str, Taint] = {}
        for request_id in self._with_media & scheduled.keys():
            self._taint_by_media(new, requests[request_id], scheduled[request_id])
        if self._has_foreign_kv:
            # Also for requests that do not run yet, since vLLM caches a load as soon as it ends.
            for request_id in self._starting:
                self._taint_if_foreign(new, requests[request_id])
        # This comes before the local hits are looked at, since a request can hit blocks that
        # another request fills in this very step.
        for tainted in self._tainted_requests.values():
            self._record_hashes(tainted)
        for request_id in self._starting.keys() & scheduled.keys():
            request, (_, loaded) = requests[request_id], self._starting.pop(request_id)
            if self._tainted_hashes and (first := self._first_tainted(request, loaded)) is not None:
                self._taint(new, request, first, _INHERITED)
        return new

    def on_finished(self, request: Request) -> None:
        request_id = request.request_id
        if self._has_foreign_kv and request_id in self._starting:
            self._taint_if_foreign({}, request)
        if (tainted := self._tainted_requests.get(request_id)) is not None:
            tainted.recorded_blocks = 0  # its blocks were in use until now, so all count as recent
            self._record_hashes(tainted)
            del self._tainted_requests[request_id]
        self._with_media.discard(request_id)
        self._starting.pop(request_id, None)

    def on_weights_replaced(self) -> None:
        self._encoder_cache.forget_all()

    def on_prefix_cache_reset(self) -> None:
        """No request has blocks now, so each one that is left will be looked at anew."""
        self._tainted_hashes.clear()
        self._tainted_requests.clear()

    def _encoder_lora(self, request: Request) -> LoraAdapter | None:
        return lora_adapter_of(request) if self._lora_changes_encoders else None

    def _note_encoded(self, request: Request, indices: list[int]) -> None:
        for index in indices:
            feature: MultiModalFeatureSpec = request.mm_features[index]
            if elsewhere.are_prepared_elsewhere(request):
                self._encoder_cache.forget(feature.identifier)
            else:
                self._encoder_cache.add(feature.identifier, self._encoder_lora(request))

    def _taint_by_media(self, new: dict[str, Taint], request: Request, tokens: int) -> None:
        """Looks at the media items that the request's next `tokens` read."""
        start = request.num_computed_tokens
        if start >= request.num_prompt_tokens:
            return
        for token in self._stale_items(request, start, start + tokens):
            self._taint(new, request, token, _STALE_ITEM)
        if self._attends_both_ways and (
            item := bidirectional.item_split_at(request, start + tokens)
        ):
            self._taint(new, request, max(item.start, start), _SPLIT_ITEM)

    def _stale_items(self, request: Request, start: int, end: int) -> Iterator[int]:
        """The offset of each item whose stale embeddings the tokens from `start` to `end` read."""
        adapter = self._encoder_lora(request)
        feature: MultiModalFeatureSpec
        for feature in request.mm_features:
            position: PlaceholderRange = feature.mm_position
            is_read = _has_embeddings(position, start, end)
            if is_read and not self._encoder_cache.is_current(feature.identifier, adapter):
                yield position.offset

    def _first_tainted(self, request: Request, loaded_tokens: int) -> int | None:
        """The first tainted token of those that the request starts with and we did not load."""
        blocks = (self._cached_tokens(request) - loaded_tokens) // self._hash_block_size
        for position, block_hash in enumerate(request.block_hashes[: max(blocks, 0)]):
            if block_hash in self._tainted_hashes:
                return position * self._hash_block_size
        return None

    def _taint_if_foreign(self, new: dict[str, Taint], request: Request) -> None:
        """Tokens beyond the local hit and our own load can only be from another connector."""
        local_hit, loaded = self._starting[request.request_id]
        if self._cached_tokens(request) > local_hit + loaded:
            self._taint(new, request, local_hit, _OTHER_CONNECTOR)

    def _cached_tokens(self, request: Request) -> int:
        """Where a starting request's hit ends. A replay starts sooner, but keeps the hit's KV."""
        tokens: int = request.num_computed_tokens
        if flag("vllm", "has_replay_start") and 0 < request.replay_start == tokens:
            return tokens + int(self._engine.prefix_replay_tokens)
        return tokens

    def _taint(self, new: dict[str, Taint], request: Request, token: int, reason: str) -> None:
        earlier = self._tainted_requests.get(request.request_id)
        if earlier is None or token < earlier.first_token:
            new[request.request_id] = Taint(token, reason)
            tainted = _TaintedRequest(request.block_hashes, token)
            self._tainted_requests[request.request_id] = tainted

    def _record_hashes(self, tainted: _TaintedRequest) -> None:
        if tainted.recorded_blocks < len(tainted.hashes):
            first = tainted.first_token // self._hash_block_size
            self._tainted_hashes.add(tainted.hashes, first, max(first, tainted.recorded_blocks))
            tainted.recorded_blocks = len(tainted.hashes)

    def _is_cached(self, block_hash: bytes) -> bool:
        return any(self._pool.get_cached_block(block_hash, [group]) for group in self._groups)


def _has_embeddings(position: PlaceholderRange, start: int, end: int) -> bool:
    """Whether any token from `start` to `end` takes one of the item's embeddings.

    An item's placeholder can have plain tokens in it too, such as the times of a video's frames.
    """
    start, end = max(start - position.offset, 0), min(end - position.offset, position.length)
    if start >= end:
        return False
    first, stop = position.get_embeds_indices_in_range(start_idx=start, end_idx=end)
    return bool(first < stop)
