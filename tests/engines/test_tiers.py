"""The host-memory tier, compression and capacity, as the connector uses them."""

import errno

import pytest

from tests.block_files import block_files, files_of
from tests.engines.harness import BLOCK
from tests.engines.oracle import prompt
from ucm_adapt.store import Outcome

PROMPT = prompt(6 * BLOCK + 5)
BLOCK_GB = 24576 / 2**30
FILE_GB = (24576 + 4096) / 2**30


@pytest.mark.parametrize("ranks", [1, 2])
def test_memory_alone_is_a_working_store(start, store, ranks):
    engine = start(store_pipeline="Cache", ranks=ranks)
    assert [engine.answer(PROMPT).given for _ in range(2)] == [0, 6 * BLOCK]
    assert not list(store.iterdir())


def test_a_hit_in_memory_needs_no_storage(start):
    engine = start()
    engine.answer(PROMPT)
    for faults in engine.faults:
        faults.inject("*", hang=True)
    assert engine.answer(PROMPT).given == 6 * BLOCK


def test_the_scheduler_hears_what_left_memory_and_the_tail_leaves_first(start):
    engine = start(store_pipeline="Cache", cache_buffer_capacity_gb=8 * BLOCK_GB, chunk=2 * BLOCK)
    engine.answer(PROMPT)
    engine.answer(prompt(4 * BLOCK, seed=1))
    assert engine.answer(PROMPT).given == 4 * BLOCK
    assert engine.ranks[0].transfers.load_counts == {Outcome.OK: 4}


def test_a_hit_runs_on_from_files_into_memory(start, store):
    start().answer(PROMPT[: 3 * BLOCK])
    engine = start(prefix_caching=True)
    engine.answer(PROMPT[: 3 * BLOCK + 1])
    engine.scheduler.reset_connector_cache()  # the head is now in the engine's cache and in files
    engine.ranks[0].faults.inject("write", error=errno.ENOSPC)
    engine.answer(PROMPT)
    assert len(block_files(store)) == 3 and engine.scheduler.reset_prefix_cache()
    assert engine.answer(PROMPT).given == 6 * BLOCK


def test_a_reset_empties_memory(start):
    engine = start(store_pipeline="Cache")
    engine.answer(PROMPT)
    engine.scheduler.reset_connector_cache()
    assert [engine.answer(PROMPT).given for _ in range(2)] == [0, 6 * BLOCK]


def test_a_queued_requests_blocks_are_read_while_it_waits(start):
    start().answer(PROMPT)
    engine = start(changes={"scheduler_config.max_num_seqs": 1})
    first = engine.add(prompt(5, seed=1), 900)
    engine.run_until(lambda: first.computed)
    queued = engine.add(PROMPT)
    engine.run_until(lambda: engine.ranks[0].transfers.prefetch_counts == {Outcome.OK: 6})
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    engine.abort(first)
    engine.drain()
    assert queued.given == 6 * BLOCK


def test_an_aborted_request_stops_its_prefetch(start):
    start().answer(PROMPT)
    engine = start(changes={"scheduler_config.max_num_seqs": 1})
    rank, first = engine.ranks[0], engine.add(prompt(5, seed=1), 900)
    engine.run_until(lambda: first.computed)
    rank.faults.inject("read", hang=True)
    queued = engine.add(PROMPT)
    engine.run_until(lambda: rank.faults.calls("read"))
    engine.abort(queued)
    engine.run_until(lambda: rank.transfers.prefetch_counts == {Outcome.CANCELLED: 6})


def test_compressed_blocks_hit_on_a_server_that_does_not_compress(start, store):
    start(store_pipeline="Cache|Compress|Posix").answer(PROMPT)
    assert all(path.stat().st_size < FILE_GB * 2**30 for path in block_files(store))
    assert start().answer(PROMPT).given == 6 * BLOCK


def test_a_full_store_keeps_the_head_that_the_engine_keeps_hitting(start, store):
    engine = start(prefix_caching=True, posix_capacity_gb=40 * FILE_GB, chunk=3 * BLOCK)
    for seed in range(1, 13):
        engine.answer(PROMPT + prompt(8 * BLOCK, seed))
    engine.run_until(lambda: len(block_files(store)) <= 40)
    assert len(block_files(store)) >= 36
    assert all(path.exists() for path in files_of(store, PROMPT, BLOCK))
