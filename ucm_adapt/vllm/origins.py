"""Finds where a request's KV stops being what this server's weights make of its inputs.

That happens where vLLM's encoder cache gives it stale embeddings, or where a connector that keys
its blocks in its own way brings them. All KV after that place is in doubt too, and vLLM's prefix
cache hands it on to other requests. We cannot stop any of that, but we save none of it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.vllm import media, siblings
from ucm_adapt.vllm.encoder_cache import EncoderCache

if TYPE_CHECKING:
    from vllm.config import LoRAConfig
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

    from ucm_adapt.vllm.adapter_keys import AdapterKeys
    from ucm_adapt.vllm.request import Adapter

_STALE_IMAGE = (
    "vLLM's encoder cache has its image from other weights, or from another sender; reset the "
    "encoder cache, and then the prefix cache"
)
_BROUGHT = "another connector brought its KV, which may be from other weights"
_INHERITED = "its hit in vLLM's prefix cache came from stale embeddings or from another connector"


class Doubt(NamedTuple):
    token: int  # the first whose KV is in doubt
    reason: str


class Origins:
    """It follows every request, since one that bypasses us still fills the engine's caches."""

    def __init__(
        self,
        engine: Scheduler,
        adapters: AdapterKeys,
        adapter_of: Callable[[Request], Adapter | None],
    ) -> None:
        config = engine.vllm_config
        lora: LoRAConfig | None = config.lora_config
        tunes_encoders = lora is not None and lora.enable_tower_connector_lora
        self._adapter_of = adapter_of if tunes_encoders else lambda request: None
        self._has_strangers = siblings.has_strangers(config.kv_transfer_config)
        self._encodes_here = not media.are_encoded_elsewhere(config)
        self._hashed_tokens: int = engine.hash_block_size
        self._encoder_cache = EncoderCache(adapters)
        self._with_images: set[str] = set()
        self._starting: dict[str, tuple[int, int]] = {}  # the engine's own hit, and our load
        self._doubted: dict[str, int] = {}  # the first token in doubt, by request
        self._unhashed: set[str] = set()  # those whose block with that token is not yet full
        # vLLM's hash of each such block. Its cache evicts by last use as well, so it has lost a
        # block long before we forget the hash.
        self._tainted: OrderedDict[bytes, None] = OrderedDict()
        self._capacity = max(65_536, 4 * engine.kv_cache_manager.block_pool.num_gpu_blocks)

    def arrive(self, request: Request) -> None:
        # With an encoder elsewhere, every request that could share such blocks bypasses us.
        if request.mm_features and self._encodes_here:
            self._with_images.add(request.request_id)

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
                self._doubt(doubts, request_id, token, _STALE_IMAGE)
        starts = {id: self._starting.pop(id) for id in self._starting.keys() & scheduled.keys()}
        for request_id, (local, loaded) in starts.items() if self._has_strangers else ():
            if requests[request_id].num_computed_tokens > local + loaded:
                self._doubt(doubts, request_id, local, _BROUGHT)
        # Before the hits are looked at, since one can be on blocks that this very step fills.
        for request_id in list(self._unhashed):
            self._taint(requests[request_id])
        for request_id, (_, loaded) in starts.items() if self._tainted else ():
            if (inherited := self._first_tainted(requests[request_id], loaded)) is not None:
                self._doubt(doubts, request_id, inherited, _INHERITED)
        return doubts

    def finish(self, request: Request) -> None:
        request_id = request.request_id
        if request_id in self._doubted:
            self._taint(request)  # again, since the engine counts its blocks as used until now
            del self._doubted[request_id]
        self._unhashed.discard(request_id)
        self._with_images.discard(request_id)
        self._starting.pop(request_id, None)

    def weights_were_replaced(self) -> None:
        self._encoder_cache.forget_all()

    def engine_cache_was_reset(self) -> None:
        """No request has blocks now, so each that is left will be looked at afresh."""
        self._tainted.clear()
        self._doubted.clear()
        self._unhashed.clear()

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
            offset, length = feature.mm_position.offset, feature.mm_position.length
            is_read = offset < start + tokens and start < offset + length
            adapter = self._adapter_of(request)
            if is_read and not self._encoder_cache.is_current(feature.identifier, adapter):
                yield offset

    def _first_tainted(self, request: Request, loaded_tokens: int) -> int | None:
        blocks = (request.num_computed_tokens - loaded_tokens) // self._hashed_tokens
        for block, block_hash in enumerate(request.block_hashes[: max(blocks, 0)]):
            if block_hash in self._tainted:
                return block * self._hashed_tokens
        return None

    def _doubt(self, doubts: dict[str, Doubt], request_id: str, token: int, why: str) -> None:
        if token < self._doubted.get(request_id, token + 1):
            doubts[request_id], self._doubted[request_id] = Doubt(token, why), token
            self._unhashed.add(request_id)

    def _taint(self, request: Request) -> None:
        block = self._doubted[request.request_id] // self._hashed_tokens
        for block_hash in request.block_hashes[block : block + 1]:
            self._unhashed.discard(request.request_id)
            self._tainted[block_hash] = None
            self._tainted.move_to_end(block_hash)
            if len(self._tainted) > self._capacity:
                self._tainted.popitem(last=False)
