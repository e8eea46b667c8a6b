"""Refuses the pools that a launch is sure to build and we cannot cache, before any is built.

The rules read no scheduler and no weights. `runtime.pools` later judges the pools that SGLang has
actually built.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from sglang.srt import runtime_context
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa, is_deepseek_v4

from ucm_adapt.compat.matrix import flag
from ucm_adapt.sglang.runtime.drafts import uses_draft_model
from ucm_adapt.sglang.runtime.pool_records import INDEXER, is_of_draft
from ucm_adapt.sglang.runtime.refusals import LEAVE_OUT, cannot_cache, refusal

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from ucm_adapt.sglang.runtime.launch import Resolved
    from ucm_adapt.store import StoreConfig

_IN_THIS_RELEASE = "in this release of SGLang"
_UPGRADE = "upgrade SGLang"
# These classes of device pool hold an indexer's keys beside the KV. Not every release has both.
_POOLS_WITH_INDEXER_KEYS = ("DSATokenToKVPool", "QSATokenToKVPool")


def refused_pools(
    model: ModelConfig,
    flags: Resolved,
    store: StoreConfig,
    *,
    speculation: SpeculativeAlgorithm | None = None,
    is_sharded: bool = False,
    is_replicated: bool = False,
) -> list[str]:
    """Returns a line for each refused pool.

    `is_sharded` stands for --enable-kv-cache-sharding. `is_replicated` says that the built cache
    has shown several ranks to hold the same pages, whether or not the flags predict that.
    """
    on_npu = flags.device == "npu"
    is_mla = model.attention_arch == AttentionArch.MLA
    is_replicated_mla = is_mla and flags.attention_ranks > 1
    is_compressed = model.is_hybrid_swa and (
        is_deepseek_v4(model.hf_config) or model.full_attention_layer_ids is None
    )
    has_window = model.is_hybrid_swa and not is_compressed and model.swa_attention_layer_ids
    # On an NPU, the indexer's keys are part of the MLA page, and have no pool of their own.
    has_indexer = is_mla and not is_compressed and is_deepseek_dsa(model.hf_config) and not on_npu
    has_draft = speculation is not None and uses_draft_model(speculation)
    locks_windows = flag("sglang", "splits_keep_window_locks")
    awaits_sidecars = flag("sglang", "awaits_sidecar_loads")
    refused = {
        (f"a model with compressed attention pools {_IN_THIS_RELEASE}", _UPGRADE): (
            is_compressed and not locks_windows
        ),
        (
            f"a model with a sliding-window pool {_IN_THIS_RELEASE}",
            f"{_UPGRADE}, or pass --disable-hybrid-swa-memory",
        ): has_window and not locks_windows,
        (f"a model with an indexer pool {_IN_THIS_RELEASE}", _UPGRADE): (
            has_indexer and not awaits_sidecars
        ),
        (f"speculative decoding with a draft model {_IN_THIS_RELEASE}", _UPGRADE): (
            has_draft and not awaits_sidecars
        ),
        ("this --speculative-algorithm", "choose EAGLE, EAGLE3, NEXTN, STANDALONE or DFLASH"): (
            speculation is not None and has_draft and not _is_known(speculation)
        ),
        ("--kv-cache-dtype mxfp8", "choose a type without block scales, such as fp8_e4m3"): (
            flags.kv_cache_dtype == "mxfp8" and not is_mla and not on_npu
        ),
        ("--enable-kv-cache-sharding", LEAVE_OUT): is_replicated_mla and is_sharded,
        # One rank saves an MLA page for all, so the other ranks need a stage that they can read.
        (
            "latent attention over several ranks in the pipeline Cache alone",
            "add a Posix or Mooncake stage to store_pipeline",
        ): (is_replicated_mla or is_replicated) and not store.is_shared,
    }
    return [cannot_cache(*feature) for feature, is_used in refused.items() if is_used]


def require_indexer_pool(device_pool: object, hosts: Iterable[str], device: str) -> None:
    """Refuses a model whose indexer has keys on the device, if HiCache has no pool for them.

    Some releases leave that pool out beside states or a window. A hit would then attend to tokens
    that stale keys have chosen. On an NPU, the keys are a part of the KV's page.
    """
    parts = (device_pool, *map(vars(device_pool).get, ("full_kv_pool", "swa_kv_pool")))
    classes = {kind.__name__ for part in parts for kind in type(part).__mro__}
    has_keys = not classes.isdisjoint(_POOLS_WITH_INDEXER_KEYS)
    has_pool = any(INDEXER in name and not is_of_draft(name) for name in hosts)
    if has_keys and not has_pool and device != "npu":
        what = "this model's indexer, for which this release of SGLang builds no host pool"
        raise refusal(what, "upgrade SGLang, or start without --enable-hierarchical-cache")


def require_current_states(speculation: SpeculativeAlgorithm) -> None:
    """Refuses a launch that could save a state which has not yet taken in its last tokens.

    With --enable-linear-replayssm-spec, SGLang applies a draft's accepted tokens to the state in
    batches. Only the strategy `extra_buffer` applies the waiting ones before it caches a state.
    """
    context = runtime_context.get_context()
    replays = uses_draft_model(speculation) and context.config_leaf("enable_linear_replayssm_spec")
    if replays and context.config_leaf("mamba_radix_cache_strategy") == "no_buffer":
        remedy = "pass --mamba-radix-cache-strategy extra_buffer"
        raise refusal("--enable-linear-replayssm-spec with the strategy no_buffer", remedy)


def _is_known(algorithm: SpeculativeAlgorithm) -> bool:
    """Whether the algorithm leaves the model's KV as it is, and tells HiCache of its own."""
    return bool(algorithm.is_eagle() or algorithm.is_standalone() or algorithm.is_dflash_family())
