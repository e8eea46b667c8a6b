"""Tests vLLM with and without each patch of the `hybrid_mamba` module.

A release outside a patch's range has to pass without that patch.
"""

import contextlib

import pytest
from vllm.v1.core.kv_cache_utils import get_group_id

from tests.engines.support.harness import is_needed, patches
from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import WrongKV, prompt
from ucm_adapt.store import Outcome


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("kind", ["mixed"])
def test_a_local_hit_that_only_attention_has_is_not_trusted(start, store, template, patched):
    alignment = template.block_size
    tokens = prompt(8 * alignment + 1)
    fails = not patched and is_needed("hybrid_mamba", "agreed_local_hit")
    with patches(without=[] if patched else ["agreed_local_hit"]):
        start().answer(tokens)
        engine = start()
        engine.answer(tokens[: 7 * alignment + 1])
        # vLLM's cache loses the states and the window, and the store has the next boundary.
        cache = engine.scheduler.kv_cache_manager
        managers = [type(each).__name__ for each in cache.coordinator.single_type_managers]
        attention = managers.index("FullAttentionManager")
        cached = [block for block in cache.block_pool.blocks if block.block_hash is not None]
        cache.evict_blocks({b.block_id for b in cached if get_group_id(b.block_hash) != attention})
        with pytest.raises(WrongKV) if fails else contextlib.nullcontext():
            assert engine.answer(tokens).cached_tokens == 8 * alignment
            assert engine.answer(tokens[: 3 * alignment] + prompt(5, seed=1)).cached_tokens == 0


@pytest.mark.parametrize(
    ("kind", "patch"),
    [
        ("gated delta", "gated_delta_hooks"),
        ("mamba2", "mamba2_hooks"),
        ("short convolution", "short_convolution_hooks"),
    ],
)
def test_a_state_is_loaded_layer_by_layer_only_with_its_hooks(model_of, store, kind, patch):
    with patches(), running_llm(model_of(kind), store, {"use_layerwise": True}) as engine:
        tokens = prompt(engine.alignment + 2)
        engine.ask(tokens, 1)
        assert engine.llm.reset_prefix_cache()
        assert engine.correct_hits(tokens, 1) == 1
        assert set(engine.transfers.load_counts) == {Outcome.OK}
        assert not any("without its hook" in line for line in engine.log)
    with (
        patches(without=[patch]),
        running_llm(model_of(kind), store, {"use_layerwise": True}) as engine,
    ):
        assert engine.correct_hits(tokens, 1) == 1
        assert any("without its hook" in line for line in engine.log)
