"""On slow storage a hit is computed, in whole or in part, and that is no failure.

Most tests tell the engine its rates. Those that have it measure them use a link that is far slower
than any machine's prefill.
"""

import os
import random
import time

import pytest

from tests.block_files import block_files
from tests.engines.scheduler.test_random_schedules import disturb
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import prompt
from tests.engines.support.rates import set_rates
from tests.waiting import until
from ucm_adapt.vllm.planner.rates import choice, speed_checks, write_backlog

pytestmark = pytest.mark.usefixtures("patched")

TOKENS, CHUNK = 2048, 256
PROMPTS = [prompt(TOKENS + 5, seed) for seed in range(3)]
SIZES = {"blocks": 512, "changes": {"model_config.max_model_len": 4096}}
LONG = SIZES | {"chunk_tokens": CHUNK}
SLOW = {"load": 1000, "prefill": 20_000}
MODES = pytest.mark.parametrize(("ranks", "async_scheduling"), [(1, False), (2, True)])
FAILURES = ("connector_load_invalid_requests", "save_blocks", "save_dropped_blocks")


@pytest.fixture
def restart(start, start_with_metrics, store):
    """Stores some prompts, and starts another engine. Returns that and its metrics."""

    def restart(stored=1, settings=(), role="kv_both", **options):
        writer = start(**LONG, ranks=options.get("ranks", 1))
        for tokens in PROMPTS[:stored]:
            writer.answer(tokens)
        launch = ucm(store, cache_buffer_capacity_gb=0.25, chunk_tokens=CHUNK, **dict(settings))
        return start_with_metrics(launch | {"kv_role": role}, **SIZES | options)

    return restart


def reads(engine):
    return sum(rank.faults.calls("read") for rank in engine.ranks)


def blocks_read(engine):
    return engine.ranks[0].connector._worker.store.stats()["posix"].loaded_blocks


@MODES
def test_an_engine_measures_its_slowest_rank_and_then_computes_its_hits(
    restart, caplog, ranks, async_scheduling
):
    settings = {"posix_data_trans_concurrency": 1, "store_pipeline": "Posix"}
    engine, front = restart(2, settings, ranks=ranks, async_scheduling=async_scheduling)
    for seed in "abc":
        engine.answer(prompt(TOKENS, seed), params={"ucm_save": False})
    engine.ranks[-1].faults.inject("open", delay_ms=400)
    first = engine.answer(PROMPTS[0])
    assert 0 < first.cached_tokens < TOKENS
    assert first.computed_tokens == len(PROMPTS[0]) - first.cached_tokens
    # The slow rank may still be in a call of the ended load, so its loaded blocks are counted.
    loaded = [rank.transfers.load_counts.total() for rank in engine.ranks]
    assert engine.answer(PROMPTS[1]).cached_tokens == 0
    assert [rank.transfers.load_counts.total() for rank in engine.ranks] == loaded
    assert front.totals("ended_load_tokens", "declined_hit_tokens") == [
        TOKENS - first.cached_tokens,
        TOKENS,
    ]
    assert front.totals(*FAILURES) == [0, 0, 0] and "fell short" not in caplog.text
    time.sleep(0.3)  # The gauges are set four times a second.
    engine.answer(prompt(5))
    assert front.value("storage_too_slow") == 1 and caplog.text.count("too slow to pay") == 1
    assert front.value("storage_tokens_per_second") <= CHUNK / 0.3


def test_hits_in_the_memory_tier_say_nothing_about_storage_and_are_never_declined(restart):
    engine, front = restart(stored=0)
    engine.answer(PROMPTS[0])
    set_rates(engine, **SLOW)
    assert engine.answer(PROMPTS[0]).cached_tokens == TOKENS
    assert not engine.ranks[0].transfers._link.take_reading()
    assert front.totals("declined_hit_tokens") == [0]


@pytest.mark.parametrize("kind", ["dense", "gated delta", "mixed"])
def test_a_declined_hit_is_not_saved_again_and_counts_as_a_use(restart, store):
    engine, front = restart(settings={"store_pipeline": "Posix"})
    set_rates(engine, **SLOW)
    assert engine.answer(PROMPTS[0]).cached_tokens == 0
    assert front.totals("posix_stored_blocks", "connector_load_invalid_requests") == [0, 0]
    assert front.totals("declined_hit_tokens", "ucm_hit_tokens") == [TOKENS, 0]
    engine.run_until(lambda: engine.ranks[0].faults.calls("touch") >= TOKENS // CHUNK)


@pytest.mark.parametrize(
    ("settings", "role", "tokens"),
    [
        ({"load_policy": "always"}, "kv_both", TOKENS),
        ({}, "kv_consumer", TOKENS),
        ({}, "kv_both", 2 * CHUNK),
    ],
)
def test_some_loads_go_ahead_on_any_link(restart, settings, role, tokens):
    engine, _ = restart(1, settings, role)
    set_rates(engine, **SLOW)
    assert engine.answer(PROMPTS[0][: tokens + 5]).cached_tokens == tokens


def test_a_handoff_is_loaded_on_any_link(start):
    handoff = start(**LONG).answer(PROMPTS[0], params={"do_remote_decode": True}).params
    engine = start(**LONG)
    set_rates(engine, **SLOW)
    assert engine.answer(PROMPTS[0], params=handoff).cached_tokens == TOKENS


@pytest.mark.parametrize("pipeline", ["Cache|Posix", "Posix"])
def test_the_link_works_for_one_request_while_the_engine_computes_another(restart, pipeline):
    engine, _ = restart(2, {"store_pipeline": pipeline}, chunk=128)
    set_rates(engine, load=1000, prefill=2000)
    engine.ranks[0].faults.inject("open", hang=True)
    jobs = [engine.add(tokens) for tokens in PROMPTS[:2]]
    engine.await_lookups()
    engine.step()
    # Further steps could finish the other request, and an idle engine would end this load.
    until(lambda: engine.ranks[0].faults.calls("open") >= 3)
    assert sorted(bool(job.computed_tokens) for job in jobs) == [False, True]
    engine.heal()
    until(lambda: blocks_read(engine) >= 3 * CHUNK // BLOCK)
    engine.drain()
    computed, loaded = sorted(job.cached_tokens for job in jobs)
    assert computed == 0 and loaded >= 3 * CHUNK


@MODES
@pytest.mark.parametrize("kind", ["dense", "gated delta", "mixed"])
def test_the_followers_of_an_ended_load_share_what_its_leader_computes(
    restart, caplog, ranks, async_scheduling, kind
):
    options = {"ranks": ranks, "async_scheduling": async_scheduling, "chunk": 4096}
    settings = {"store_pipeline": "Posix"}
    engine, front = restart(1, settings, prefix_caching=True, **options)
    engine.ranks[-1].faults.inject("read", hang=True)
    jobs = [engine.add(PROMPTS[0]) for _ in range(3)]
    engine.await_lookups()
    engine.run_until(lambda: engine.ranks[-1].faults.calls("read"))
    set_rates(engine, load=10, prefill=20_000)
    engine.drain()
    assert sum(job.computed_tokens for job in jobs) <= len(PROMPTS[0]) + 2 * (2 * BLOCK + 5)
    assert front.totals("ended_load_tokens", "connector_load_invalid_requests") == [TOKENS, 0]
    assert front.totals("posix_stored_blocks") == [0] and "fell short" not in caplog.text


def test_a_speed_check_notices_that_storage_has_recovered(restart):
    engine, _ = restart(stored=2)
    set_rates(engine, load=100, prefill=20_000)
    assert engine.answer(PROMPTS[0]).cached_tokens == 0
    until(lambda: blocks_read(engine) == TOKENS // BLOCK)
    engine.answer(prompt(5))
    assert engine.answer(PROMPTS[1]).cached_tokens == TOKENS


def test_waiting_loads_leave_half_of_the_pool_to_other_requests(restart):
    engine, _ = restart(3, {"store_pipeline": "Posix"}, blocks=400)
    set_rates(engine, prefill=1)  # No load falls behind such an engine.
    engine.ranks[0].faults.inject("read", hang=True)
    hits = [engine.add(tokens) for tokens in PROMPTS]
    miss = engine.add(prompt(TOKENS, "miss"), params={"ucm_save": False})
    engine.await_lookups()
    engine.run_until(miss.request.is_finished)
    assert engine.used_blocks == TOKENS // BLOCK
    engine.heal()
    engine.drain()
    assert [job.cached_tokens for job in hits] == [TOKENS] * 3


@pytest.mark.parametrize("pipeline", ["Cache|Posix", "Posix"])
def test_slow_storage_gets_whole_prefixes_and_the_memory_tier_everything(
    start, store, caplog, monkeypatch, pipeline
):
    monkeypatch.setattr(write_backlog, "BEHIND_S", 0.2)
    settings = {"store_pipeline": pipeline, "posix_data_trans_concurrency": 1, "timeout_ms": 2000}
    engine = start(**LONG, chunk=CHUNK, **settings)
    engine.ranks[0].faults.inject("rename", delay_ms=250)
    prompts = [prompt(TOKENS + 5, seed) for seed in range(6)]
    saves = engine.ranks[0].transfers._saves
    for tokens in prompts:
        job = engine.add(tokens)
        while not job.request.is_finished():
            engine.step()
            time.sleep(0.04)
            if "Cache" in pipeline:  # Each step's saves are copied before the next step.
                until(lambda: all(task.released() for task in saves.tasks()))
    engine.drain()
    engine.heal()
    time.sleep(0.3)  # A write that was cancelled as it ran still ends.
    files = len(block_files(store))
    assert 0 < files < len(prompts) * TOKENS // CHUNK and "only the start" in caplog.text

    other, no_save = start(**LONG), {"params": {"ucm_save": False}}
    prefixes = [other.answer(tokens, **no_save).cached_tokens for tokens in prompts]
    assert sum(prefixes) == files * CHUNK
    if "Cache" in pipeline:
        assert engine.answer(prompts[-1], **no_save).cached_tokens == TOKENS


def test_a_repeat_of_a_prompt_writes_what_went_only_to_memory(start, store, monkeypatch):
    engine = start(**LONG)
    with monkeypatch.context() as patch:
        patch.setattr(write_backlog.WriteBacklog, "has_room", lambda *_: False)
        engine.answer(PROMPTS[0])
    assert not block_files(store)
    repeat = engine.add(PROMPTS[0])
    engine.await_lookups()
    engine.drain()
    assert repeat.cached_tokens == start(**LONG).answer(PROMPTS[0]).cached_tokens == TOKENS


@pytest.mark.parametrize("kind", ["mla"])
@pytest.mark.parametrize("is_behind", [False, True])
def test_kv_that_one_rank_writes_is_in_every_ranks_memory(start, store, monkeypatch, is_behind):
    monkeypatch.setattr(write_backlog.WriteBacklog, "has_room", lambda *_: not is_behind)
    engine, tokens = start(ranks=2), prompt(6 * BLOCK + 5)
    engine.answer(tokens)
    assert sum(rank.transfers.save_counts.total() for rank in engine.ranks) == len(
        block_files(store)
    )
    assert len(block_files(store)) == (0 if is_behind else 6)
    assert engine.answer(tokens).cached_tokens == 6 * BLOCK and reads(engine) == 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCHEDULES", 6))))
@pytest.mark.parametrize("kind", ["dense", "gated delta", "window only", "mixed"])
def test_no_schedule_on_a_changing_link_gives_wrong_kv_or_leaks_a_block(
    start, start_with_metrics, store, template, monkeypatch, kind, seed
):
    rng, alignment = random.Random(f"{kind} {seed}"), template.block_size
    settings = {
        "use_layerwise": rng.random() < 0.3,
        "store_pipeline": rng.choice(["Posix", "Cache|Posix"]),
        "cache_buffer_capacity_gb": rng.choice([0.0004, 0.01]),
        "chunk_tokens": rng.choice([1, 3]) * alignment,
        "posix_data_trans_concurrency": 2,
    }
    ranks, documents = 1 + seed % 3 // 2, [prompt(8 * alignment + 3, each) for each in range(12)]
    warm = start(ranks=ranks, chunk_tokens=settings["chunk_tokens"])
    for document in documents[:10]:
        warm.answer(document)

    # Without these allowances, even the short loads of short prompts are declined and ended.
    for name in "SHORT_TOKENS", "MIN_LOSS_S", "_MIN_GAIN_S":
        monkeypatch.setattr(choice, name, 1e-9)
    monkeypatch.setattr(speed_checks, "_SHORTEST_LOAD_PAUSE_S", 0.05)
    monkeypatch.setattr(write_backlog, "BEHIND_S", 0.01)
    monkeypatch.setattr(write_backlog, "_HORIZON", 0.0001)
    engine, front = start_with_metrics(
        ucm(store, **settings),
        ranks=ranks,
        prefix_caching=seed % 2 == 0 or template.scheduler_kv_config.has_mamba_layers,
        async_scheduling=seed % 4 < 2,
        chunk=rng.choice([2 * alignment + 8, 1024]),
        blocks=rng.choice([20, 60]) * (2 if kind == "mixed" else 1),
        use_layerwise=settings["use_layerwise"],
    )
    set_rates(engine, load=10, prefill=1000)
    engine.answer(documents[0])
    assert front.value("declined_hit_tokens_total") > 0
    for _ in range(25):
        shared = rng.choice(documents)[
            : rng.choice([rng.randrange(1, 8 * alignment), 8 * alignment])
        ]
        engine.add(shared + prompt(rng.randrange(20), rng.random()), rng.randrange(1, 20))
        for _ in range(rng.randrange(6)):
            set_rates(engine, load=rng.choice([10, 500, 100_000, 100_000]), prefill=1000)
            rng.choice(engine.ranks).faults.inject("read", delay_ms=rng.choice([0, 10]))
            engine.step()
            if rng.random() < 0.2:
                disturb(engine, store, rng)
    engine.heal()
    engine.drain()

    # Whatever was saved along the way has to be right, too.
    restarted = start(ranks=ranks, chunk_tokens=settings["chunk_tokens"])
    again = [restarted.add(job.tokens) for job in engine.jobs.values()]
    restarted.drain()
    assert any(job.cached_tokens for job in again)
