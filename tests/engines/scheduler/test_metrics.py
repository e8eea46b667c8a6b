"""Our metrics pass through vLLM's own stats, logging and Prometheus classes."""

import errno
import json

import pytest

from tests.block_files import files_of, flip_a_byte
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import prompt
from ucm_adapt.metrics import store_meter

pytestmark = pytest.mark.usefixtures("patched")

PROMPT = prompt(6 * BLOCK + 5)


@pytest.mark.parametrize(("ranks", "async_scheduling"), [(1, False), (2, True)])
def test_an_idle_engine_has_reported_every_hit_by_its_tier(
    start, start_with_metrics, ranks, async_scheduling
):
    start(ranks=ranks).answer(PROMPT[: 4 * BLOCK])
    engine, front = start_with_metrics(ranks=ranks, async_scheduling=async_scheduling)
    engine.answer(PROMPT)
    assert front.totals("posix_lookup_query_blocks", "posix_lookup_hit_blocks") == [6, 4]
    assert front.totals("posix_served_blocks", "posix_stored_blocks") == [4 * ranks, 2 * ranks]
    assert front.totals("save_blocks", "save_dropped_blocks") == [2 * ranks, 0]
    from_memory = front.value("cache_served_blocks_total")

    engine.answer(PROMPT)
    assert front.totals("total_prefix_query_tokens", "ucm_hit_tokens") == [2 * len(PROMPT), 160]
    assert front.totals("cache_lookup_hit_blocks", "cache_lookup_miss_blocks") == [6, 6]
    assert front.value("cache_served_blocks_total") - from_memory == 6 * ranks
    block_bytes = front.value("posix_s2h_bytes_total") / (4 * ranks)
    assert front.totals("load_blocks", "load_bytes") == [10 * ranks, 10 * ranks * block_bytes]
    assert front.value("load_duration_ms_count") == 2 * ranks
    assert front.value("cache_store_capacity_bytes") == ranks << 28
    assert front.value("posix_store_health") == 1
    assert front.value("ucm_hit_tokens_total", engine=0) == 0


def test_local_hits_are_told_apart(start_with_metrics):
    engine, front = start_with_metrics(prefix_caching=True)
    for _ in range(2):
        engine.answer(PROMPT)
    assert front.totals("gpu_hbm_hit_tokens", "gpu_hbm_hit_blocks", "ucm_hit_tokens") == [96, 6, 0]


def test_damage_recomputes_and_lost_saves_are_counted(start, start_with_metrics, store):
    start(ranks=2).answer(PROMPT)
    flip_a_byte(files_of(store, PROMPT, BLOCK)[4])
    engine, front = start_with_metrics(ucm(store, store_pipeline="Posix"), ranks=2)
    engine.ranks[0].faults.inject("write", error=errno.ENOSPC)
    engine.answer(PROMPT)
    assert front.totals("posix_damaged_blocks", "save_dropped_blocks") == [1, 1]
    assert front.totals("connector_load_invalid_requests", "connector_load_invalid_blocks") == [
        1,
        2,
    ]
    engine.lookup_faults.inject("stat", error=errno.EIO)
    engine.answer(PROMPT[: BLOCK + 1], params={"ucm_save": False})
    assert front.totals("connector_lookup_errors", "posix_io_errors") == [1, 2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_layerwise_load_is_counted_once_and_whole(
    start, start_with_metrics, store, caplog, ranks
):
    start(ranks=ranks).answer(PROMPT)
    engine, front = start_with_metrics(
        ucm(store, use_layerwise=True), ranks=ranks, use_layerwise=True
    )
    for rank in engine.ranks:
        rank.faults.inject("read", error=errno.EIO)
    engine.answer(PROMPT)
    assert "load by layer" in caplog.text
    failures = front.totals("connector_load_invalid_requests", "connector_load_invalid_blocks")
    assert failures == [1, 6]


@pytest.mark.parametrize("serialised", [True, False])
def test_a_multi_connectors_children_add_up(
    start, start_with_metrics, two_children, tmp_path, monkeypatch, serialised
):
    # This makes both children report in the same step.
    monkeypatch.setattr(store_meter, "_INTERVAL_S", 0)
    start(kv_transfer=ucm(tmp_path / "second")).answer(PROMPT)
    engine, front = start_with_metrics(two_children, serialised)
    engine.answer(PROMPT)
    assert front.totals("total_prefix_query_tokens", "ucm_hit_tokens") == [len(PROMPT), 96]
    assert front.totals("load_blocks", "save_blocks") == [6, 6]
    assert front.value("interval_lookup_hit_rates_count") == 1
    assert (front.value("lookup_duration_ms_count"), front.value("store_state")) == (2, 0)
    lines = []
    front.log.log(lambda *parts: lines.append(parts[1]))
    assert "'loaded blocks': 6" in lines[0]


def test_metrics_can_be_turned_off(start_with_metrics, store, two_children):
    engine, front = start_with_metrics(ucm(store, enable_metrics=False))
    engine.answer(PROMPT)
    assert front.value("save_blocks_total") is None

    two_children["kv_connector_extra_config"]["connectors"][0] = ucm(store, enable_metrics=False)
    engine, front = start_with_metrics(two_children)
    engine.answer(prompt(2 * BLOCK, seed=1))
    assert front.totals("save_blocks", "total_prefix_query_blocks") == [2, 2]


def test_a_trace_tells_salts_apart_and_lacks_what_may_not_be_saved(start, tmp_path):
    engine = start(enable_record_traces=True, trace_directory=str(tmp_path / "traces"))
    tokens = prompt(600)
    engine.answer(tokens, 3)
    engine.answer(tokens[:520], 2)
    engine.answer(tokens, cache_salt="other")
    engine.answer(tokens, params={"ucm_save": False})
    engine.close()
    (path,) = (tmp_path / "traces").iterdir()
    first, shorter, salted = map(json.loads, path.read_text().splitlines())
    assert (first["input_length"], first["output_length"], len(first["hash_ids"])) == (600, 3, 2)
    assert shorter["hash_ids"][0] == first["hash_ids"][0] != salted["hash_ids"][0]
