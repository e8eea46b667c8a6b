"""Saving checkpoints: the recurrent states at boundaries that a prefill step runs past."""

import errno

import pytest

from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import prompt

pytestmark = [pytest.mark.usefixtures("patched"), pytest.mark.parametrize("kind", ["gated delta"])]
NEVER_HITS = "saved can never hit"


@pytest.fixture
def alignment(template):
    return template.block_size


@pytest.fixture
def tokens(alignment):
    return prompt(5 * alignment + 7)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_each_prompt_of_a_batch_has_its_state_saved(
    start, caplog, alignment, tokens, async_scheduling
):
    prompts = [tokens, *(prompt(len(tokens), seed) for seed in range(1, 6))]
    engine = start(async_scheduling=async_scheduling)
    for each in prompts:
        engine.add(each, 3)
    engine.drain()
    assert [start().answer(each).cached_tokens for each in prompts] == 6 * [5 * alignment]
    assert NEVER_HITS not in caplog.text


def test_a_server_warns_when_its_attention_blocks_have_no_state(start, caplog, monkeypatch, tokens):
    monkeypatch.setattr("ucm_adapt.vllm.scheduler.checkpoints.of_step", lambda step: {})
    monkeypatch.setattr(
        "ucm_adapt.vllm.scheduler.block_pool.VllmBlockPool.is_cached", lambda *_: False
    )
    start().answer(tokens)
    assert NEVER_HITS in caplog.text
    assert start().answer(tokens).cached_tokens == 0


def test_a_short_an_aborted_or_a_stored_prompt_brings_no_warning(start, caplog, alignment, tokens):
    engine = start(chunk=2 * alignment)
    engine.answer(prompt(alignment - 1))
    engine.answer(prompt(alignment, seed=1))
    job = engine.add(prompt(9 * alignment, seed=2))
    engine.run_until(lambda: job.computed_tokens > 2 * alignment)
    engine.abort(job)
    for _ in range(2):
        start().answer(tokens, 2 * alignment)
    assert NEVER_HITS not in caplog.text


def test_the_state_of_a_pass_on_a_failed_load_stays_out_of_the_engines_cache(
    start, alignment, tokens
):
    start().answer(tokens[: 2 * alignment + 1])
    engine = start(use_layerwise=True, store_pipeline="Posix", async_scheduling=True)
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    assert engine.answer(tokens).request.num_preemptions == 1
    assert (
        engine.answer(tokens, 3).cached_tokens == 5 * alignment
    )  # the oracle checks the answer's tokens


def test_a_checkpoint_block_that_the_engine_has_since_freed_is_not_saved(start, alignment, tokens):
    engine = start(chunk=2 * alignment)
    job = engine.add(tokens)
    engine.run_until(lambda: job.computed_tokens > 0)
    cache = engine.scheduler.kv_cache_manager
    for group, manager in enumerate(cache.coordinator.single_type_managers):
        if type(manager).__name__ == "MambaManager":
            # After a speculative step, vLLM leaves such an entry for the scheduler's next pass.
            pending_offload = job.request.request_id, group, cache.block_pool.blocks[-1], alignment
            vars(manager).get("_pending_boundary_state_offloads", []).append(pending_offload)
    engine.drain()
    assert start().answer(tokens[: alignment + 1]).cached_tokens == 0


def test_a_prompt_hits_when_the_engine_keeps_its_states_inside_blocks(model_of, kind, store):
    """With --prefix-match-unit, the engine's own checkpoint would be at 176 tokens."""
    options = {"block_size": 64, "prefix_match_unit": 16}
    for hits in (0, 2):
        with running_llm(model_of(kind), store, **options) as engine:
            assert engine.correct_hits(prompt(180)) == hits
