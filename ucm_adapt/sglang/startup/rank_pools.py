"""Decides which shard a rank's pages belong to, and describes its host pools for both formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.sglang.runtime import layout, pools
from ucm_adapt.sglang.startup import support
from ucm_adapt.sglang.storage.transfers import KV, Pool

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig


class RankPools(NamedTuple):
    """A rank's host pools by name, in the three forms that their pages can be stored in."""

    chunks: dict[str, Pool]
    pages: dict[str, Pool]
    format_1: dict[str, Pool]


def is_quantized_as_loaded(config: ModelConfig) -> bool:
    """Whether SGLang quantises the weights itself, and does not read them quantised.

    Such weights get a scale from each rank's own query heads too, so the ranks round one KV head in
    different ways.
    """
    described = (
        vars(each).get("quantization_config") for each in (config.hf_config, config.hf_text_config)
    )
    return config.quantization is not None and not any(described)


def open_pools(
    scheduler: Scheduler,
    config: HiCacheStorageConfig,
    hosts: Mapping[str, pools.HostPool],
    chunk_pages: int,
    *,
    has_equal_scales: bool,
    is_shared: bool,
) -> RankPools:
    """Describes the `hosts`, for chunks of `chunk_pages` and for single pages.

    `has_equal_scales` says that all ranks scale their KV alike, so that equal heads have equal
    bytes. `is_shared` says that a rank can read what another one has saved.
    """
    runner = scheduler.tp_worker.model_runner
    rank: int = config.tp_rank
    is_latent = support.is_replicated(config)
    heads = layout.heads_of(runner.model, runner.model_config.hf_text_config, rank, config.tp_size)
    # The number of neighbouring ranks that hold the same KV. States are each rank's own.
    replicas = 1
    if is_latent:
        replicas = config.tp_size
    elif heads is not None and has_equal_scales and not is_quantized_as_loaded(runner.model_config):
        replicas = config.tp_size * heads.held // heads.total

    opened = RankPools({}, {}, {})
    for name, host in hosts.items():
        old = pools.open_pool(name, host, 0 if name == KV and is_latent else rank)
        opened.format_1[name] = new = old
        text = ""
        if name == KV:
            is_writer = rank % replicas == 0 or not is_shared
            new = old._replace(shard=rank // replicas, is_writer=is_writer)
            page_bytes = sum(old.memory.part_sizes)
            text = layout.text_of(host, runner.model, heads, runner.kv_cache_dtype, page_bytes)
        for form, pages in ((opened.pages, 1), (opened.chunks, chunk_pages if name == KV else 1)):
            form[name] = new._replace(memory=pools.memory_in_chunks(name, host, pages, text))
    return opened
