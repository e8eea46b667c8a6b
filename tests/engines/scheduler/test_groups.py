"""Models with several cache groups, or with one that keeps only a window or a state."""

import errno

import pytest

from tests.block_files import (
    block_files,
    chunk_file,
    files_of,
    flip_a_byte,
    forge_zeroed_kv,
    shard_of,
)
from tests.engines.support.harness import BLOCK
from tests.engines.support.oracle import WrongKV, prompt
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Outcome

pytestmark = pytest.mark.usefixtures("patched")

WINDOW = 64
each_kind = pytest.mark.parametrize(
    "kind", ["gated delta", "sliding window", "window only", "mixed"]
)
with_states = pytest.mark.parametrize("kind", ["gated delta", "mixed"])
in_both_modes = pytest.mark.parametrize("use_layerwise", [False, True])


@pytest.fixture
def alignment(template):
    return template.block_size


@pytest.fixture
def tokens(alignment):
    return prompt(8 * alignment + 5)


@pytest.mark.parametrize(
    ("kind", "learns"), [("dense", True), ("gated delta", False), ("sliding window", False)]
)
def test_memory_alone_has_the_learned_policy_only_for_a_plain_model(start, caplog, learns):
    start(store_pipeline="Cache")
    assert ("cache_policy is lru" not in caplog.text) is learns


@each_kind
@in_both_modes
@pytest.mark.parametrize(("async_scheduling", "ranks", "chunk"), [(False, 1, 1024), (True, 2, 100)])
def test_a_prompt_hits_to_its_last_boundary_after_a_restart(
    start, alignment, tokens, use_layerwise, async_scheduling, ranks, chunk
):
    options = {"async_scheduling": async_scheduling, "ranks": ranks, "chunk": chunk}
    assert start(**options).answer(tokens).cached_tokens == 0
    job = start(use_layerwise=use_layerwise, **options).answer(tokens, 3)
    assert job.cached_tokens == 8 * alignment and job.request.num_preemptions == 0


@each_kind
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_chats_next_turn_hits_the_generated_tokens(start, alignment, async_scheduling):
    first = start(async_scheduling=async_scheduling).answer(prompt(alignment + 3), 10 * alignment)
    assert start().answer(first.tokens + prompt(30, seed=1)).cached_tokens == 11 * alignment
    assert start().answer(first.tokens[: 5 * alignment + 1]).cached_tokens == 5 * alignment


@each_kind
@in_both_modes
def test_a_load_continues_the_local_hit(start, caplog, alignment, tokens, use_layerwise):
    start().answer(tokens)
    engine = start(prefix_caching=True, use_layerwise=use_layerwise)
    engine.answer(tokens[: 7 * alignment + 1])
    assert engine.answer(tokens).cached_tokens == 8 * alignment
    assert "r1, total_blocks_num: 8, hit hbm: 7, hit external: 1" in caplog.text


@pytest.mark.parametrize("kind", ["dense", "sliding window"])
def test_a_late_lookup_loads_what_it_found(start, caplog, alignment):
    tokens = prompt(60 * alignment + 5)
    start(ranks=2).answer(tokens)
    engine = start(ranks=2, lookup_timeout_ms=1000, posix_lookup_concurrency=1)
    engine.lookup_faults.inject("stat", delay_ms=25)
    assert 0 < engine.answer(tokens).cached_tokens < 60 * alignment
    assert "it took longer than lookup_timeout_ms" in caplog.text


@each_kind
def test_a_prompt_that_is_stored_whole_goes_on_from_an_earlier_boundary(start, alignment):
    aligned = prompt(4 * alignment)
    for _ in range(2):
        start().answer(aligned)
    assert start().answer(aligned).cached_tokens == 3 * alignment


@pytest.mark.parametrize("kind", ["gated delta"])
def test_only_the_last_state_is_loaded(start, alignment, tokens):
    start(chunk=alignment, changes={"cache_config.prefix_cache_retention_interval": None}).answer(
        tokens
    )
    engine = start()
    assert engine.answer(tokens).cached_tokens == 8 * alignment
    assert engine.ranks[0].transfers.load_counts == {Outcome.OK: 8 + 2}  # two groups of states


@pytest.mark.parametrize("kind", ["window only"])
def test_only_the_window_is_looked_up_and_loaded(start, tokens):
    start().answer(tokens)
    engine = start()
    assert engine.answer(tokens).cached_tokens == 8 * BLOCK
    assert engine.ranks[0].faults.calls("read") == WINDOW // BLOCK
    assert engine.lookup_faults.calls("stat") == WINDOW // BLOCK


@pytest.mark.parametrize("kind", ["window only"])
@pytest.mark.parametrize(("gone", "blocks"), [(10, 40), (37, 37), (2, 40), (39, 39)])
def test_a_hit_ends_at_the_last_boundary_with_a_whole_window(start, store, gone, blocks):
    tokens = prompt(40 * BLOCK + 1)
    start().answer(tokens)
    files_of(store, tokens, BLOCK)[gone].unlink()
    assert start().answer(tokens).cached_tokens == blocks * BLOCK


@pytest.mark.parametrize("kind", ["gated delta"])
def test_a_hit_ends_at_the_last_boundary_with_attention_and_every_state(
    start, store, alignment, tokens
):
    for end in (3 * alignment + 1, len(tokens)):
        start().answer(tokens[:end])
    last = files_of(store, tokens, alignment)[7].name.partition(".")[0]
    states = [path for path in block_files(store) if path.name.startswith(last)]
    assert len(states) == 3
    states[1].unlink()
    assert start().answer(tokens).cached_tokens == 3 * alignment
    assert start().answer(tokens).cached_tokens == 8 * alignment


@with_states
def test_a_shared_prefix_gets_a_state_where_two_prompts_part(start, alignment):
    document = prompt(4 * alignment + 3)
    questions = [document + prompt(3 * alignment, seed) for seed in (1, 2, 3)]
    assert [start().answer(tokens).cached_tokens for tokens in questions] == [0, 0, 4 * alignment]


@each_kind
@in_both_modes
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_damage_in_any_group_on_any_rank_is_recomputed_and_saved_again(
    start, store, template, alignment, tokens, use_layerwise, async_scheduling
):
    options = {"ranks": 2, "use_layerwise": use_layerwise, "async_scheduling": async_scheduling}
    start(ranks=2).answer(tokens)
    for group in range(len(template.worker_kv_config.kv_cache_groups)):
        flip_a_byte(chunk_file(store, tokens[: 8 * alignment], group, shard=group % 2))
        assert start(**options).answer(tokens, 3).computed_tokens >= len(tokens)
        assert start(**options).answer(tokens, 3).computed_tokens < alignment


@each_kind
def test_a_failed_load_keeps_the_local_hit(start, alignment, tokens):
    start().answer(tokens)
    engine = start(prefix_caching=True, store_pipeline="Posix")
    engine.answer(tokens[: 5 * alignment + 1])
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    assert engine.answer(tokens).cached_tokens == 5 * alignment


@with_states
def test_the_oracle_fails_on_a_zeroed_state(start, store, template, tokens):
    start().answer(tokens)
    managers = start().scheduler.kv_cache_manager.coordinator.single_type_managers
    group = [type(manager).__name__ for manager in managers].index("MambaManager")
    for path in store.rglob(f"*.{group}.0.*"):
        forge_zeroed_kv(path)
    with pytest.raises(WrongKV, match="the state after"):
        start().answer(tokens)


@each_kind
def test_memory_alone_serves_every_group(start, alignment, tokens):
    engine = start(store_pipeline="Cache", ranks=2)
    engine.answer(tokens)
    assert engine.scheduler.reset_prefix_cache()
    assert engine.answer(tokens).cached_tokens == 8 * alignment


@pytest.mark.parametrize("kind", ["sliding window"])
def test_stuck_saves_of_a_window_do_not_keep_their_request_from_finishing(start):
    small = {"cache_buffer_capacity_gb": 1e-4, "timeout_ms": 600_000}
    engine = start(blocks=62, chunk=4 * BLOCK, **small)
    engine.ranks[0].faults.inject("write", hang=True)
    engine.run_until(engine.add(prompt(48 * BLOCK)).request.is_finished)
    engine.heal()
    engine.drain()


@pytest.mark.parametrize("kind", ["gated delta"])
def test_states_without_prefix_caching_are_refused_naming_the_flag(start):
    with pytest.raises(UnsupportedError, match="--enable-prefix-caching"):
        start(prefix_caching=False)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["mla"])
@pytest.mark.parametrize("store_pipeline", ["Posix", "Cache|Posix"])
def test_latents_are_written_once_for_all_ranks(start, store, tokens, store_pipeline):
    engine = start(ranks=2, chunk=2 * BLOCK, store_pipeline=store_pipeline)
    engine.answer(tokens)
    assert list(map(shard_of, block_files(store))) == 8 * [0]
    assert [rank.faults.calls("rename") for rank in engine.ranks] == [4, 4]
    assert (
        engine.answer(tokens).cached_tokens
        == start(ranks=2).answer(tokens).cached_tokens
        == 8 * BLOCK
    )


@pytest.mark.full
@pytest.mark.parametrize("kind", ["mla"])
def test_latents_in_memory_alone_are_kept_by_every_rank(start, tokens):
    engine = start(ranks=2, store_pipeline="Cache")
    assert [engine.answer(tokens).cached_tokens for _ in range(2)] == [0, 8 * BLOCK]
