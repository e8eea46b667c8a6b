"""The metrics on their way from a store to Prometheus, with no engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client import REGISTRY, CollectorRegistry, multiprocess

from tests.block_files import block_files, flip_a_byte
from tests.unit.store.test_store import DATA, HASHES, PARTITION, PARTS, dump
from ucm_adapt.metrics import Exporter, Metrics, StoreMeter, catalogue
from ucm_adapt.store import Faults, HealthConfig, Memory, StageStats, State, Store, StoreConfig

LABELS = ["model_name", "engine"]


@pytest.fixture
def exported(request):
    """A function that exports metrics under this test's own labels, and returns their reader."""
    values = [request.node.name, "0"]
    labels = dict(zip(LABELS, values, strict=True))

    def exported(metrics):
        exporter = Exporter(LABELS)
        exporter.announce(values)
        if snapshot := metrics.take():
            exporter.export(snapshot, values)
        return lambda name: REGISTRY.get_sample_value(f"ucm:{name}", labels)

    return exported


def test_counts_start_at_zero_and_a_gauge_with_its_first_reading(exported):
    value = exported(Metrics())
    assert {value(name) for name in catalogue.COUNTERS} == {0}
    assert {value(name) for name in catalogue.GAUGES} == {None}


def test_each_value_is_exported_once(exported):
    metrics = Metrics()
    for _ in range(2):
        metrics.count_prompt(tokens=64, local=16, external=47, block_tokens=16)
        metrics.count_load(blocks=3, size=300, seconds=0.004)
        exported(metrics)
    value = exported(metrics)
    assert (value("ucm_hit_tokens_total"), value("ucm_hit_blocks_total")) == (94, 6)
    assert (value("load_duration_ms_count"), value("load_duration_ms_sum")) == (2, 8)


def test_ranks_add_up_their_memory_and_not_the_directory_that_they_share(exported, tmp_path):
    config = StoreConfig([tmp_path], posix_capacity_gb=1, cache_buffer_capacity_gb=0.25)
    engine = Metrics()
    for _ in range(2):
        with Store(config) as store:
            StoreMeter(store, rank := Metrics()).read()
        engine.merge(rank.take())
        value = exported(engine)
    assert value("cache_store_capacity_bytes") == 1 << 29
    assert value("posix_store_capacity_bytes") == 1 << 30


def test_a_stores_tiers_damage_and_health_are_read(exported, tmp_path):
    faults, metrics = Faults(), Metrics()
    health = HealthConfig(health_check_interval_s=0.01, health_check_timeout_s=0.5)
    with Store(StoreConfig([tmp_path], store_health=health), faults=faults) as store:
        meter = StoreMeter(store, metrics)
        dump(store).wait()
        meter.read()
        assert exported(metrics)("posix_store_health") == 1
        store.clear_cache()
        flip_a_byte(block_files(tmp_path)[0])
        store.load(PARTITION, HASHES, Memory.from_buffer(bytearray(DATA), PARTS), range(3)).wait()
        faults.inject("ping", hang=True)
        while store.health().state is not State.STALLED:
            os.sched_yield()
        meter.read()
        faults.heal()
    value = exported(metrics)
    assert value("posix_h2s_bytes_total") == 3 * sum(PARTS)
    assert (value("posix_served_blocks_total"), value("posix_damaged_blocks_total")) == (2, 1)
    assert (value("posix_store_health"), value("store_state")) == (0, 2)
    assert value("posix_store_used_bytes") is None, "unknown without a capacity"


def test_every_statistic_of_a_stage_has_a_metric():
    assert (*catalogue.Tier._fields, "stalled") == StageStats._fields


def test_several_processes_export_into_one_page(tmp_path):
    code = """if True:
        from ucm_adapt.metrics import Exporter, Metrics
        metrics = Metrics()
        metrics.count_save(blocks=2, size=10, seconds=0.1, dropped=1)
        metrics.set("store_state", "here", 1)
        Exporter(["model_name"]).export(metrics.take(), ["m"])
    """
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", code], env=env, check=True)
    multiprocess.MultiProcessCollector(page := CollectorRegistry(), tmp_path)
    assert page.get_sample_value("ucm:save_blocks_total", {"model_name": "m"}) == 4
    assert page.get_sample_value("ucm:store_state", {"model_name": "m"}) == 1


def test_the_manual_has_every_metric():
    manual = (Path(__file__).parents[3] / "docs" / "metrics.md").read_text()
    manuals = "".join(manual.replace("TIER", tier) for tier in catalogue.TIERS)
    names = [*catalogue.COUNTERS, *catalogue.HISTOGRAMS, *catalogue.GAUGES]
    assert [name for name in names if f"`{name}`" not in manuals] == []
