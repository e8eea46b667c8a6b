"""Finds where a request's KV stops being what this server's weights make of its inputs.

That happens where vLLM's encoder cache gives it stale embeddings, or where a connector that keys
its blocks in its own way brings them. All KV after that place is in doubt too, and vLLM's prefix
cache hands it on to other requests. We cannot stop any of that, but we save none of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.vllm.scheduler import media
from ucm_adapt.vllm.scheduler.encoder_cache import EncoderCache
from ucm_adapt.vllm.scheduler.taints import Taints
from ucm_adapt.vllm.startup import other_connectors

if TYPE_CHECKING:
    from vllm.config import LoRAConfig
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

    from ucm_adapt.vllm.planner.lora_keys import LoraKeys
    from ucm_adapt.vllm.planner.request_state import Adapter

_STALE_IMAGE = (
    "vLLM's encoder cache has its image from other weights, or from another sender; reset the "
    "encoder cache, and then the prefix cache"
)
_BROUGHT = "another connector brought its KV, which may be from other weights"
_INHERITED = "its hit in vLLM's prefix cache came from stale embeddings or from another connector"


class Doubt(NamedTuple):
    token: int  # the first whose KV is in doubt
    reason: str


@dataclass
class _Doubted:
    hashes: Sequence[bytes]  # the engine's own list for the request, which grows
    token: int  # the first whose KV is in doubt
    tainted_blocks: int = 0  # how far along `hashes` the taints have got


class Origins:
    """It follows every request, since one that bypasses us still fills the engine's caches."""

    def __init__(
        self,
        engine: Scheduler,
        adapters: LoraKeys,
        adapter_of: Callable[[Request], Adapter | None],
    ) -> None:
        config = engine.vllm_config
        lora: LoRAConfig | None = config.lora_config
        tunes_encoders = lora is not None and lora.enable_tower_connector_lora
        self._adapter_of = adapter_of if tunes_encoders else lambda request: None
        self._has_foreign_kv = other_connectors.can_bring_foreign_kv(config.kv_transfer_config)
        self._encodes_here = not media.are_encoded_elsewhere(config)
        self._hashed_tokens: int = engine.hash_block_size
        self._encoder_cache = EncoderCache(adapters)
        self._with_images: set[str] = set()
        self._starting: dict[str, tuple[int, int]] = {}  # the engine's own hit, and our load
        self._doubted: dict[str, _Doubted] = {}  # by request
        self._pool: BlockPool = engine.kv_cache_manager.block_pool
        self._groups = range(len(engine.kv_cache_manager.coordinator.single_type_managers))
        self._taints = Taints(
            self._is_cached,
            lambda: (each.hashes for each in self._doubted.values()),
            other_connectors.has_offloading(config.kv_transfer_config),
        )

    def arrive(self, request: Request) -> None:
        # With an encoder elsewhere, every request that could share such blocks bypasses us.
        if request.mm_features and self._encodes_here:
            self._with_images.add(request.request_id)

    def offer(self, request: Request, local_tokens: int) -> None:
        """The engine is about to fill the blocks after its own hit afresh."""
        if self._taints:
            self._taints.drop_evicted(request.block_hashes[local_tokens // self._hashed_tokens :])

    def place(self, request_id: str, local_tokens: int, loaded_tokens: int) -> None:
        """The engine has found blocks for a request that it asked us about."""
        self._starting[request_id] = local_tokens, loaded_tokens

    def step(self, step: SchedulerOutput, requests: Mapping[str, Request]) -> dict[str, Doubt]:
        """The requests whose KV this step puts in doubt."""
        scheduled = step.num_scheduled_tokens
        for request_id, indices in step.scheduled_encoder_inputs.items():
            self._note_encoded(requests[request_id], indices)
        doubts: dict[str, Doubt] = {}
        for request_id in self._with_images & scheduled.keys():
            for token in self._stale_images(requests[request_id], scheduled[request_id]):
                self._doubt(doubts, requests[request_id], token, _STALE_IMAGE)
        # Those that do not run yet count too: vLLM caches what was loaded as soon as it is there.
        for request_id in self._starting if self._has_foreign_kv else ():
            self._doubt_if_brought(doubts, requests[request_id])
        # Before the hits are looked at, since one can be on blocks that this very step fills.
        for doubted in self._doubted.values():
            self._taint(doubted)
        for request_id in self._starting.keys() & scheduled.keys():
            request, (_, loaded) = requests[request_id], self._starting.pop(request_id)
            if self._taints and (inherited := self._first_tainted(request, loaded)) is not None:
                self._doubt(doubts, request, inherited, _INHERITED)
        return doubts

    def finish(self, request: Request) -> None:
        request_id = request.request_id
        if self._has_foreign_kv and request_id in self._starting:
            self._doubt_if_brought({}, request)
        if (doubted := self._doubted.get(request_id)) is not None:
            doubted.tainted_blocks = 0  # all again, since its blocks were in use until now
            self._taint(doubted)
            del self._doubted[request_id]
        self._with_images.discard(request_id)
        self._starting.pop(request_id, None)

    def weights_were_replaced(self) -> None:
        self._encoder_cache.forget_all()

    def engine_cache_was_reset(self) -> None:
        """No request has blocks now, so each that is left will be looked at afresh."""
        self._taints.clear()
        self._doubted.clear()

    def _note_encoded(self, request: Request, indices: list[int]) -> None:
        for index in indices:
            feature: MultiModalFeatureSpec = request.mm_features[index]
            if media.are_prepared_elsewhere(request):
                self._encoder_cache.forget(feature.identifier)
            else:
                self._encoder_cache.add(feature.identifier, self._adapter_of(request))

    def _stale_images(self, request: Request, tokens: int) -> Iterator[int]:
        """The offsets of those that the request's next tokens take embeddings of."""
        start = request.num_computed_tokens
        feature: MultiModalFeatureSpec
        for feature in request.mm_features if start < request.num_prompt_tokens else ():
            position: PlaceholderRange = feature.mm_position
            adapter = self._adapter_of(request)
            is_read = _has_embeddings(position, start, start + tokens)
            if is_read and not self._encoder_cache.is_current(feature.identifier, adapter):
                yield position.offset

    def _first_tainted(self, request: Request, loaded_tokens: int) -> int | None:
        blocks = (request.num_computed_tokens - loaded_tokens) // self._hashed_tokens
        for block, block_hash in enumerate(request.block_hashes[: max(blocks, 0)]):
            if block_hash in self._taints:
                return block * self._hashed_tokens
        return None

    def _doubt_if_brought(self, doubts: dict[str, Doubt], request: Request) -> None:
        local, loaded = self._starting[request.request_id]
        if request.num_computed_tokens > local + loaded:
            self._doubt(doubts, request, local, _BROUGHT)

    def _doubt(self, doubts: dict[str, Doubt], request: Request, token: int, why: str) -> None:
        earlier = self._doubted.get(request.request_id)
        if earlier is None or token < earlier.token:
            doubts[request.request_id] = Doubt(token, why)
            self._doubted[request.request_id] = _Doubted(request.block_hashes, token)

    def _taint(self, doubted: _Doubted) -> None:
        if doubted.tainted_blocks < len(doubted.hashes):
            first = doubted.token // self._hashed_tokens
            self._taints.add(doubted.hashes, first, max(first, doubted.tainted_blocks))
            doubted.tainted_blocks = len(doubted.hashes)

    def _is_cached(self, block_hash: bytes) -> bool:
        return any(self._pool.get_cached_block(block_hash, [group]) for group in self._groups)


def _has_embeddings(position: PlaceholderRange, start: int, end: int) -> bool:
    """Whether any of these tokens takes one. A placeholder can hold plain tokens as well."""
    start, end = max(start - position.offset, 0), min(end - position.offset, position.length)
    if start >= end:
        return False
    first, stop = position.get_embeds_indices_in_range(start_idx=start, end_idx=end)
    return bool(first < stop)
