"""What is saved, and what hits, when nothing goes wrong."""

import pytest
import torch

from tests.block_files import block_files, files_of, forge_zeroed_kv
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import WrongKV, prompt

PROMPT = prompt(6 * BLOCK + 5)


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("chunk", [1024, 23])
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_whole_block_hits_after_a_restart(
    start, store, prefix_caching, async_scheduling, chunk, ranks
):
    options = {
        "prefix_caching": prefix_caching,
        "async_scheduling": async_scheduling,
        "chunk": chunk,
        "ranks": ranks,
    }
    assert start(**options).answer(PROMPT, 3).cached_tokens == 0
    assert len(block_files(store)) == 6 * ranks
    assert start(**options).answer(PROMPT, 3).cached_tokens == 6 * BLOCK


def test_the_oracle_fails_on_zeroed_kv(start, store):
    start().answer(PROMPT)
    forge_zeroed_kv(files_of(store, PROMPT, BLOCK)[2])
    with pytest.raises(WrongKV, match=f"token {2 * BLOCK}"):
        start().answer(PROMPT)


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_whole_prompt_hit_leaves_one_token_to_compute(start, prefix_caching):
    aligned = PROMPT[: 4 * BLOCK]
    start().answer(aligned)
    engine = start(prefix_caching=prefix_caching)
    for _ in range(2):
        assert engine.answer(aligned).computed_tokens == 1


def test_a_hit_ends_at_the_first_different_token(start):
    start().answer(PROMPT)
    other = [*PROMPT[: 3 * BLOCK + 15], 0, *PROMPT[4 * BLOCK :]]
    assert start().answer(other).cached_tokens == 3 * BLOCK


def test_a_load_continues_the_local_hit_and_is_logged(start, caplog):
    start().answer(PROMPT)
    engine = start(prefix_caching=True)
    engine.answer(PROMPT[: 2 * BLOCK + 1])
    assert engine.answer(PROMPT, id="two\nlines").cached_tokens == 6 * BLOCK
    line = r"request_id: two\nlines, total_blocks_num: 6, hit hbm: 2, hit external: 4"
    assert caplog.messages.count(line) == 1
    assert engine.ranks[0].faults.calls("read") == 6


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_chats_next_turn_hits_the_generated_tokens(start, async_scheduling):
    first = start(async_scheduling=async_scheduling).answer(PROMPT[:20], 3 * BLOCK)
    assert start().answer(first.tokens + prompt(30, seed=1)).cached_tokens == 4 * BLOCK


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_block_completed_by_the_last_sampled_token_is_not_saved(start, store, async_scheduling):
    job = start(async_scheduling=async_scheduling).answer(PROMPT[: BLOCK + 10], 6)
    assert len(job.tokens) == 2 * BLOCK
    assert len(block_files(store)) == 1


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_block_is_not_copied_before_the_step_that_writes_it(start, async_scheduling):
    """The second request has a local hit on blocks that the same step is still computing."""
    engine = start(prefix_caching=True, async_scheduling=async_scheduling)
    first, second = engine.add(PROMPT, 2), engine.add(PROMPT, 2)
    engine.await_lookups()
    engine.step()
    assert (first.cached_tokens, second.cached_tokens) == (0, 6 * BLOCK)
    assert not engine.scheduler.connector.has_pending_push_work()
    engine.drain()
    assert start().answer(PROMPT).cached_tokens == 6 * BLOCK


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_fifty_requests_read_their_shared_prefix_once(start, prefix_caching):
    start().answer(PROMPT[: 3 * BLOCK])
    engine = start(prefix_caching=prefix_caching, blocks=300)
    disk = engine.ranks[0].faults
    disk.inject("read", hang=True)
    jobs = [engine.add(PROMPT[: 3 * BLOCK] + prompt(5, seed)) for seed in range(50)]
    engine.run_until(lambda: engine.used_blocks == (3 if prefix_caching else 150))
    disk.heal()
    engine.drain()
    assert {job.cached_tokens for job in jobs} == {3 * BLOCK}
    assert disk.calls("read") == 3


def test_a_queued_request_hits_what_was_saved_while_it_waited(start):
    engine = start(changes={"scheduler_config.max_num_seqs": 1})
    first, queued = engine.add(PROMPT, 300), engine.add(PROMPT)
    engine.await_lookups()
    engine.drain()
    assert (first.cached_tokens, queued.cached_tokens) == (0, 6 * BLOCK)


def test_a_long_answer_is_saved_while_it_is_generated(start, store):
    engine = start()
    job = engine.add(PROMPT[:5], 900)
    engine.run_until(lambda: len(block_files(store)) >= 16)
    assert not job.request.is_finished()


def test_a_hit_is_not_saved_again(start):
    start().answer(PROMPT)
    engine = start()
    engine.answer(PROMPT)
    assert not engine.ranks[0].transfers.save_counts


def test_a_prompt_under_the_threshold_is_neither_looked_up_nor_saved(start, store):
    engine = start(persist_token_threshold=len(PROMPT))
    engine.answer(PROMPT[:-1])
    assert not block_files(store) and engine.lookup_faults.calls("stat") == 0
    engine.answer(PROMPT)
    assert len(block_files(store)) == 6


def test_a_consumer_loads_but_does_not_save(start, store):
    start().answer(PROMPT[: 2 * BLOCK])
    consumer = start(kv_transfer=ucm(store) | {"kv_role": "kv_consumer"})
    assert consumer.answer(PROMPT).cached_tokens == 2 * BLOCK
    assert len(block_files(store)) == 2


@pytest.mark.parametrize("skips_cache", [None, False])
def test_prompt_logprobs_are_computed_but_still_saved(start, store, skips_cache):
    sampling = {"prompt_logprobs": 0, "skip_reading_prefix_cache": skips_cache}
    for _ in range(2):
        assert start().answer(PROMPT, sampling=sampling).cached_tokens == 0
        assert len(block_files(store)) == 6


@pytest.mark.parametrize("order", ["LBHNC", "LBNHC", "BLHNC", "BLNHC", "LHBNC", "BHLNC"])
def test_each_physical_order_of_the_kv_round_trips(start, template, order):
    sizes = dict(zip("BHNC", next(iter(template.tensors.values())).shape, strict=True))
    sizes["L"] = len(template.tensors)

    def tensors():
        storage = torch.full([sizes[axis] for axis in order], torch.nan)
        layers = storage.permute([order.index(axis) for axis in "LBHNC"])
        return dict(zip(template.tensors, layers, strict=True))

    start(tensors=tensors).answer(PROMPT)
    assert start(tensors=tensors).answer(PROMPT).cached_tokens == 6 * BLOCK
