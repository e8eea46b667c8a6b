"""When a request saves new blocks, it also saves the earlier blocks that storage has lost."""

import errno
import os
import time
from unittest import mock

import pytest

from tests.block_files import block_files, files_of
from tests.engines.support.harness import BLOCK
from tests.engines.support.oracle import prompt
from ucm_adapt.cli import main
from ucm_adapt.vllm.planner.save.prefix_repair import PrefixRepair

SYSTEM = prompt(10 * BLOCK)


def document(seed, blocks=2, block_tokens=BLOCK):
    return prompt(blocks * block_tokens + 5, seed)


def answer_after_lookups(engine, *args, **kwargs):
    """Waits for storage first, since the harness could otherwise finish before storage answers."""
    job = engine.add(*args, **kwargs)
    engine.await_lookups()
    engine.drain()
    return job


def prune(store):
    assert main(["store", "prune", str(store), "--max-size", "0B"]) == 0
    assert not block_files(store)


def expire(store):
    for path in block_files(store):
        os.utime(path, (time.time() - 7200,) * 2)


def evict_the_end(store):
    for path in files_of(store, SYSTEM, BLOCK)[7:]:
        path.unlink()


def lose_one(store):
    files_of(store, SYSTEM, BLOCK)[3].unlink()


@pytest.mark.parametrize("lose", [prune, expire, evict_the_end, lose_one])
@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_prefix_that_only_memory_has_is_saved_again(start, store, lose, prefix_caching, ranks):
    options = {"ranks": ranks, "max_age_hours": 1}
    engine = start(prefix_caching=prefix_caching, **options)
    engine.answer(SYSTEM + document(1, blocks=0))
    lose(store)
    assert answer_after_lookups(engine, SYSTEM + document(2)).cached_tokens == 10 * BLOCK
    assert start(**options).answer(SYSTEM + document(2)).cached_tokens == 12 * BLOCK


def test_an_answer_is_saved_with_its_prompt(start, store):
    engine, tokens = start(prefix_caching=True), SYSTEM + document(1, blocks=0)
    engine.answer(tokens)
    prune(store)
    chat = engine.answer(tokens, 8 * BLOCK).tokens
    assert start().answer(chat).cached_tokens == 18 * BLOCK


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("kind", ["window only", "sliding window", "gated delta", "mixed"])
@pytest.mark.parametrize("prefix_is_local", [True, False])
def test_a_window_or_a_state_is_saved_again_too(start, store, template, prefix_is_local):
    alignment = template.block_size
    system, engine = prompt(6 * alignment), start(prefix_caching=True)
    engine.answer([*system, 1])
    prune(store)
    assert prefix_is_local or engine.scheduler.reset_prefix_cache()
    tokens = system + document(1, blocks=1, block_tokens=alignment)
    assert answer_after_lookups(engine, tokens).cached_tokens == 6 * alignment
    assert start().answer(tokens).cached_tokens == 7 * alignment
    # A state that was loaded is saved again only if vLLM keeps it in its cache.
    if prefix_is_local or not template.scheduler_kv_config.has_mamba_layers:
        assert start().answer([*system, 2]).cached_tokens == 6 * alignment


def test_a_stored_prefix_costs_a_few_lookups_once_and_no_save(start):
    system, engine = prompt(60 * BLOCK), start(prefix_caching=True)
    engine.answer([*system, 1])
    stats, saves = engine.lookup_faults.calls("stat"), engine.ranks[0].transfers.save_counts
    engine.answer([*system, 2])
    assert engine.lookup_faults.calls("stat") == stats
    answer_after_lookups(engine, system + document(1, blocks=1), 2 * BLOCK)
    assert engine.lookup_faults.calls("stat") - stats <= 33
    assert saves.total() == 60 + 3


@pytest.mark.parametrize(
    ("store_pipeline", "scans"), [("Posix", 0), ("Cache", 0), ("Cache|Posix", 1)]
)
def test_a_chain_is_scanned_at_most_once_and_only_with_both_tiers(start, store_pipeline, scans):
    engine = start(store_pipeline=store_pipeline)
    engine.answer([*SYSTEM, 1])
    scan = PrefixRepair._tokens_in_memory
    with mock.patch.object(
        PrefixRepair, "_tokens_in_memory", autospec=True, side_effect=scan
    ) as counted:
        engine.answer([*SYSTEM, 2], 4 * BLOCK, params={"max_offload_tokens": len(SYSTEM)})
    assert counted.call_count == scans


def test_a_hole_in_a_long_prefix_is_found_as_the_sample_moves(start, store):
    system, engine = prompt(60 * BLOCK), start(prefix_caching=True)
    engine.answer([*system, 1])
    for hole in (30, 31):
        files_of(store, system, BLOCK)[hole].unlink()
        for seed in (hole, -hole - 100):
            answer_after_lookups(engine, system + document(seed, blocks=1))
        assert all(path.exists() for path in files_of(store, system, BLOCK))


def test_nothing_waits_for_the_check_and_a_late_answer_serves_the_next_request(start, store):
    engine, tokens = start(prefix_caching=True), SYSTEM + document(1, blocks=0)
    engine.answer(tokens)
    prune(store)
    engine.lookup_faults.inject("stat", hang=True)
    for _ in range(3):
        engine.answer(tokens, 2 * BLOCK)
    assert len(block_files(store)) == 2
    engine.heal()
    answer_after_lookups(engine, SYSTEM + document(2))
    assert start().answer(tokens).cached_tokens == 10 * BLOCK


def test_a_request_that_opts_out_saves_no_prefix_and_the_next_one_does(start, store):
    engine = start(prefix_caching=True)
    engine.answer(SYSTEM[: 5 * BLOCK + 1])
    prune(store)
    answer_after_lookups(engine, SYSTEM + document(1), params={"ucm_save": False})
    assert not block_files(store)
    assert answer_after_lookups(engine, SYSTEM + document(2)).cached_tokens == 10 * BLOCK
    assert (
        start().answer(SYSTEM + document(1), params={"ucm_save": False}).cached_tokens == 10 * BLOCK
    )
    assert len(block_files(store)) == 12


@pytest.mark.parametrize("store_pipeline", ["Posix", "Cache|Posix"])
def test_a_requests_failed_save_is_tried_again_once_storage_is_back(start, store, store_pipeline):
    engine = start(store_pipeline=store_pipeline)
    rank, tokens = engine.ranks[0], prompt(2 * BLOCK + 1)
    rank.faults.inject("write", error=errno.EIO)
    job = engine.add(tokens, 600)
    engine.run_until(lambda: rank.transfers.save_counts)
    engine.heal()
    engine.drain()
    assert start().answer(job.tokens).cached_tokens == len(job.tokens) // BLOCK * BLOCK
