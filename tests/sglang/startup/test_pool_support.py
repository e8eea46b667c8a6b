"""Which pools are refused: by the flags before any is built, and by what SGLang then declares."""

import pytest
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, HybridLinearKVPool
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from tests.sglang.launching import log_of_failed, serve
from ucm_adapt.compat.matrix import flag
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.sglang.runtime.launch import Resolved
from ucm_adapt.sglang.runtime.pool_records import kind_in
from ucm_adapt.sglang.startup.pool_support import (
    refused_pools,
    require_current_states,
    require_indexer_pool,
)
from ucm_adapt.sglang.storage.transfers import Kind
from ucm_adapt.store import StoreConfig

ON_A_GPU = Resolved(True, "ucm", None, False, "cuda", "auto", 1, 1, 1)
TAKES_SIDECARS = flag("sglang", "awaits_sidecar_loads")
TAKES_WINDOWS = flag("sglang", "splits_keep_window_locks")
# This gives the pool of states another name, as a new kind of pool would have.
NEW_KIND = """\
import wrapt

@wrapt.when_imported("sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler")
def rename(module):
    build = module.build_pool_entry
    module.build_pool_entry = lambda name, **rest: build(
        name="ring" if name == "mamba" else name, **rest
    )
"""


@pytest.mark.parametrize(
    ("kind", "flags", "refused"),
    [
        ("deepseek v3.2", {}, None if TAKES_SIDECARS else "an indexer pool in this release"),
        ("deepseek v3.2", {"device": "npu"}, None),
        ("gpt-oss", {}, None if TAKES_WINDOWS else "or pass --disable-hybrid-swa-memory"),
        ("deepseek v4", {}, None if TAKES_WINDOWS else "compressed attention pools in this"),
        ("mla", {"attention_ranks": 2}, None),
        ("dense", {"kv_cache_dtype": "mxfp8"}, "--kv-cache-dtype mxfp8"),
        ("dense", {"kv_cache_dtype": "fp8_e4m3"}, None),
    ],
)
def test_the_flags_predict_a_refused_pool(model_of, store, kind, flags, refused):
    model = ModelConfig(str(model_of(kind)))
    found = refused_pools(model, ON_A_GPU._replace(**flags), StoreConfig([store]))
    assert [refused in line for line in found] == [True] * bool(refused)


@pytest.mark.parametrize("algorithm", SpeculativeAlgorithm, ids=lambda each: each.name)
def test_only_known_drafts_are_accepted(model, store, algorithm):
    accepted = {"NONE", "NGRAM"}
    if TAKES_SIDECARS:
        accepted |= {"EAGLE", "EAGLE3", "FROZEN_KV_MTP", "STANDALONE", "DFLASH", "DSPARK"}
    config = ModelConfig(str(model))
    found = refused_pools(config, ON_A_GPU, StoreConfig([store]), speculation=algorithm)
    assert (not found) == (algorithm.name in accepted)


def test_a_built_cache_is_refused_for_what_the_flags_did_not_predict(model):
    config, memory_only = ModelConfig(str(model)), StoreConfig([], store_pipeline="Cache")
    assert refused_pools(config, ON_A_GPU, memory_only) == []
    (line,) = refused_pools(config, ON_A_GPU, memory_only, is_replicated=True)
    assert "in the pipeline Cache alone" in line


def test_a_draft_that_replays_states_needs_the_extra_buffer():
    def require(strategy):
        flags = {"enable_linear_replayssm_spec": True, "mamba_radix_cache_strategy": strategy}
        with get_context().override_server_args(**flags):
            require_current_states(SpeculativeAlgorithm.EAGLE)

    require("extra_buffer")
    with pytest.raises(UnsupportedError, match="--mamba-radix-cache-strategy extra_buffer"):
        require("no_buffer")


def test_an_indexer_that_has_no_host_pool_is_refused():
    """SGLang's own classes of pool, as it nests them for a model with states. They hold nothing."""
    hybrid = HybridLinearKVPool.__new__(HybridLinearKVPool)
    hybrid.full_kv_pool = DSATokenToKVPool.__new__(DSATokenToKVPool)
    require_indexer_pool(hybrid, ["kv", "mamba", "indexer"], "cuda")
    require_indexer_pool(hybrid, ["kv", "mamba"], "npu")
    with pytest.raises(UnsupportedError, match="indexer, for which this release"):
        require_indexer_pool(hybrid, ["kv", "mamba", "draft_indexer"], "cuda")


def test_a_sidecar_is_of_the_kind_of_the_pool_that_it_follows():
    trailing = {"hit_policy": PoolHitPolicy.TRAILING_PAGES}
    assert kind_in(PoolTransfer("new", indices_from_pool="kv")) is Kind.PAGES
    assert kind_in(PoolTransfer("new", indices_from_pool="swa", **trailing)) is Kind.WINDOW
    with pytest.raises(UnsupportedError, match="the new pool, whose hit policy is"):
        kind_in(PoolTransfer("new", indices_from_pool="kv", **trailing))


@pytest.mark.full
def test_an_unknown_pool_with_indices_of_its_own_is_refused_by_name(model_of, store, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NEW_KIND)
    env = {"PYTHONPATH": str(tmp_path)}
    log = log_of_failed(serve(model_of("short convolution"), store, hybrid=True, env=env))
    assert "cannot cache a model with a cache pool of the kind ring" in log
