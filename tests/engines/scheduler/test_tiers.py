"""The host-memory tier, compression and capacity, as the connector uses them."""

import errno
import os
import time

import pytest

from tests.block_files import block_files, files_of, flip_a_byte
from tests.engines.support.harness import BLOCK
from tests.engines.support.oracle import prompt
from ucm_adapt.cli import main
from ucm_adapt.store import Outcome

PROMPT = prompt(6 * BLOCK + 5)
BLOCK_GB = 24576 / 2**30
FILE_GB = (24576 + 4096) / 2**30


@pytest.mark.parametrize("ranks", [1, 2])
def test_memory_alone_is_a_working_store(start, store, ranks):
    engine = start(store_pipeline="Cache", ranks=ranks)
    assert [engine.answer(PROMPT).cached_tokens for _ in range(2)] == [0, 6 * BLOCK]
    assert not list(store.iterdir())


def test_a_hit_in_memory_needs_no_storage(start):
    engine = start()
    engine.answer(PROMPT)
    for faults in engine.faults:
        faults.inject("*", hang=True)
    assert engine.answer(PROMPT).cached_tokens == 6 * BLOCK


def test_the_scheduler_hears_what_left_memory_and_the_tail_leaves_first(start):
    engine = start(store_pipeline="Cache", cache_buffer_capacity_gb=8 * BLOCK_GB, chunk=2 * BLOCK)
    engine.answer(PROMPT)
    engine.answer(prompt(4 * BLOCK, seed=1))
    assert engine.answer(PROMPT).cached_tokens == 4 * BLOCK
    assert engine.ranks[0].transfers.load_counts == {Outcome.OK: 4}


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"ranks": 2, "use_layerwise": True}], ids=str)
def test_the_learned_policy_keeps_part_of_a_loop_that_lru_loses_whole(start, options):
    prompts = [prompt(6 * BLOCK + 5, seed) for seed in range(20)]

    def hit_blocks(rounds, **policy):
        """Returns how many blocks hit in the last round."""
        capacity = {"store_pipeline": "Cache", "cache_buffer_capacity_gb": 60 * BLOCK_GB}
        engine = start(**capacity, **options, **policy)
        return sum([engine.answer(each).cached_tokens for each in prompts * rounds][-20:]) // BLOCK

    assert hit_blocks(2, cache_policy="lru") == 0
    assert hit_blocks(30) > 40


def test_an_expired_block_is_recomputed_and_saved_again(start, store):
    start().answer(PROMPT)
    for path in files_of(store, PROMPT, BLOCK)[4:]:
        os.utime(path, (time.time() - 7200,) * 2)
    assert [start(max_age_hours=1).answer(PROMPT).cached_tokens // BLOCK for _ in range(2)] == [
        4,
        6,
    ]


def test_a_server_saves_again_what_the_store_tools_removed(start, store):
    engine = start(store_pipeline="Posix")
    engine.answer(PROMPT)
    files = files_of(store, PROMPT, BLOCK)
    flip_a_byte(files[5])
    for command, options, left in [
        ("scrub", [], 5),
        ("prune", ["--max-size", f"{2 * files[0].stat().st_size}B"], 2),
        ("prune", ["--namespace", files[0].parents[1].name], 0),
    ]:
        assert main(["store", command, str(store), *options]) == 0
        assert [engine.answer(PROMPT).cached_tokens // BLOCK for _ in range(2)] == [left, 6]


def test_a_hit_runs_on_from_files_into_memory(start, store):
    start().answer(PROMPT[: 3 * BLOCK])
    engine = start(prefix_caching=True)
    engine.answer(PROMPT[: 3 * BLOCK + 1])
    # The prefix is now only in vLLM's prefix cache and in files.
    engine.scheduler.reset_connector_cache()
    engine.ranks[0].faults.inject("write", error=errno.ENOSPC)
    engine.answer(PROMPT)
    assert len(block_files(store)) == 3 and engine.scheduler.reset_prefix_cache()
    assert engine.answer(PROMPT).cached_tokens == 6 * BLOCK


def test_a_reset_empties_memory(start):
    engine = start(store_pipeline="Cache")
    engine.answer(PROMPT)
    engine.scheduler.reset_connector_cache()
    assert [engine.answer(PROMPT).cached_tokens for _ in range(2)] == [0, 6 * BLOCK]


def test_a_queued_requests_blocks_are_read_while_it_waits(start):
    start().answer(PROMPT)
    engine = start(changes={"scheduler_config.max_num_seqs": 1})
    first = engine.add(prompt(5, seed=1), 900)
    engine.run_until(lambda: first.computed_tokens)
    queued = engine.add(PROMPT)
    engine.run_until(lambda: engine.ranks[0].transfers.prefetch_counts == {Outcome.OK: 6})
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    engine.abort(first)
    engine.drain()
    assert queued.cached_tokens == 6 * BLOCK


def test_an_aborted_request_stops_its_prefetch(start):
    start().answer(PROMPT)
    engine = start(changes={"scheduler_config.max_num_seqs": 1})
    rank, first = engine.ranks[0], engine.add(prompt(5, seed=1), 900)
    engine.run_until(lambda: first.computed_tokens)
    rank.faults.inject("read", hang=True)
    queued = engine.add(PROMPT)
    engine.run_until(lambda: rank.faults.calls("read"))
    engine.abort(queued)
    engine.run_until(lambda: rank.transfers.prefetch_counts == {Outcome.CANCELLED: 6})


def test_compressed_blocks_hit_on_a_server_that_does_not_compress(start, store):
    start(store_pipeline="Cache|Compress|Posix").answer(PROMPT)
    assert all(path.stat().st_size < FILE_GB * 2**30 for path in block_files(store))
    assert start().answer(PROMPT).cached_tokens == 6 * BLOCK


def test_a_full_store_keeps_the_prefix_that_the_engine_keeps_hitting(start, store):
    engine = start(prefix_caching=True, posix_capacity_gb=40 * FILE_GB, chunk=3 * BLOCK)
    for seed in range(1, 13):
        engine.answer(PROMPT + prompt(8 * BLOCK, seed))
    engine.run_until(lambda: len(block_files(store)) <= 40)
    assert len(block_files(store)) >= 36
    assert all(path.exists() for path in files_of(store, PROMPT, BLOCK))
