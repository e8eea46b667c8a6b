"""Decides which shard a rank's pages belong to, and describes its host pools for both formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.matrix import flag
from ucm_adapt.sglang.runtime import layout, pools, ranks
from ucm_adapt.sglang.runtime.drafts import draft_runners
from ucm_adapt.sglang.runtime.pool_records import DRAFTS_WITH_HEADS, STATES, PoolRecord, record_of
from ucm_adapt.sglang.runtime.refusals import refusal
from ucm_adapt.sglang.shards import Place, Shard
from ucm_adapt.sglang.startup import pool_support, support
from ucm_adapt.sglang.storage.transfers import KV, Kind, Pool

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.model_executor.model_runner import ModelRunner

    from ucm_adapt.store.layout import Heads


def is_quantized_as_loaded(config: ModelConfig) -> bool:
    """Whether SGLang quantises the weights itself, and does not read them quantised.

    Such weights get a scale from each rank's own query heads too, so the ranks round one KV head in
    different ways.
    """
    described = (
        vars(each).get("quantization_config") for each in (config.hf_config, config.hf_text_config)
    )
    return config.quantization is not None and not any(described)


class RankPools:
    """A rank's host pools by name, in the three forms that their pages can be stored in.

    SGLang adds a draft's pools after it has built the backend, so these dictionaries can grow.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        config: HiCacheStorageConfig,
        hosts: Mapping[str, pools.HostPool],
        chunk_pages: int,
        *,
        has_equal_scales: bool,
        is_shared: bool,
    ) -> None:
        """Describes the `hosts`, for chunks of `chunk_pages` and for single pages.

        `has_equal_scales` says that all ranks scale their KV alike, so that equal heads have equal
        bytes. `is_shared` says that a rank can read what another one has saved.
        """
        self.records: dict[str, PoolRecord] = {}
        self.chunks: dict[str, Pool] = {}
        self.pages: dict[str, Pool] = {}
        self.format_1: dict[str, Pool] = {}
        self._runner = runner = scheduler.tp_worker.model_runner
        self._chunk_pages = chunk_pages
        self._is_shared = is_shared
        self._is_latent = support.is_replicated(config)
        self._has_other_ranks = config.tp_size > 1
        self._place = place = ranks.place_of(config)
        self._heads = heads = self._heads_of(runner)
        # The number of neighbouring ranks that hold the same KV heads. A draft's layers can lie in
        # the model's pages, so they have to divide their heads in the same way.
        self._replicas = 1
        rounds_heads_alike = all(
            self._heads_of(each) == heads and not is_quantized_as_loaded(each.model_config)
            for each in (runner, *draft_runners(scheduler))
        )
        if heads is not None and has_equal_scales and rounds_heads_alike:
            self._replicas = place.tensor_ranks * heads.held // heads.total
        pool_support.require_indexer_pool(runner.token_to_kv_pool, hosts, runner.device)
        if STATES in hosts:
            pool_support.require_current_states(scheduler.spec_algorithm)
        for name, host in hosts.items():
            self.add(name, host)

    def add(self, name: str, host: pools.HostPool) -> None:
        record = record_of(name, host, [*self.records, name], self._is_latent)
        self._require_every_writer(record)
        in_format_1 = pools.open_pool(name, host, 0 if record.is_replicated else self._place.rank)
        layout_text = ""
        if name == KV:
            model, dtype = self._runner.model, self._runner.kv_cache_dtype
            layout_text = layout.text_of(
                host, model, self._heads, dtype, sum(in_format_1.memory.part_sizes)
            )
        elif record.kind is not Kind.STATE and in_format_1.page_size != self.pages[KV].page_size:
            raise refusal(f"the {name} pool, whose pages are not those of the KV")
        shard = self._shard_of(record, self._place)
        is_writer = shard.is_writer or not self._is_shared
        chunk_pages = 1 if record.kind is Kind.STATE else self._chunk_pages
        for form, pages in ((self.pages, 1), (self.chunks, chunk_pages)):
            memory = pools.memory_in_chunks(name, host, pages, layout_text)
            form[name] = Pool(memory, in_format_1.page_size, record.group, shard.number, is_writer)
        self.records[name], self.format_1[name] = record, in_format_1._replace(group=record.group)

    def count_shards(self, name: str) -> int:
        """Returns how many different shards of a pool the ranks of this pipeline stage hold."""
        own = self._place
        places = (
            own._replace(tensor_rank=tensor_rank, context_rank=context_rank)
            for tensor_rank in range(own.tensor_ranks)
            for context_rank in range(own.context_ranks)
        )
        return len({self._shard_of(self.records[name], place).number for place in places})

    def _heads_of(self, runner: ModelRunner) -> Heads | None:
        config, place = runner.model_config.hf_text_config, self._place
        return layout.heads_of(runner.model, config, place.tensor_rank, place.tensor_ranks)

    def _shard_of(self, record: PoolRecord, place: Place) -> Shard:
        if record.is_replicated:
            return place.shard_of_latents(pools.context_ranks_of(record.host))
        if record.kind in (Kind.PAGES, Kind.WINDOW):
            return place.shard_of_heads(self._replicas)
        return place.shard_of_states()

    def _require_every_writer(self, record: PoolRecord) -> None:
        """Refuses a pool that differs between ranks, if SGLang would save only the first rank's."""
        if not self._is_latent or not self._has_other_ranks or record.is_replicated:
            return
        what = (
            f"the {record.name} pool, which has KV heads, beside latent attention on several ranks"
        )
        if record.name not in (STATES, *DRAFTS_WITH_HEADS):
            raise refusal(what)
        saves_every_draft = flag("sglang", "saves_every_ranks_draft") or is_active("sglang")
        if record.name != STATES and not saves_every_draft:
            raise refusal(what, "set ENABLE_UCM_PATCH=1, or upgrade SGLang")
