"""vLLM's scheduler and both sides of our connector, on a real Mooncake cluster."""

import contextlib
import signal

import pytest

from tests.cpu_engines.server import connector
from tests.engines.support.handoff import FOR_EVER, is_kept_waiting
from tests.engines.support.harness import BLOCK, patches
from tests.engines.support.oracle import prompt
from tests.mooncake.cluster import Cluster
from tests.waiting import until
from ucm_adapt.store import State


@pytest.fixture
def cluster(tmp_path):
    with patches(), Cluster(tmp_path) as cluster:
        yield cluster.start()


@pytest.fixture
def launch(cluster, store):
    def launch(pipeline, role="kv_both", **settings):
        base = {"store_pipeline": pipeline, "master_server_address": cluster.address}
        base |= {"global_segment_size_gb": 0, "io_buffer_mb": 8, "storage_backends": str(store)}
        base |= {"lookup_timeout_ms": 30_000, "handoff_timeout_ms": FOR_EVER}
        base["store_health"] = {"health_check_timeout_s": 30}
        return connector(base | settings, "ucm_adapt.vllm") | {"kv_role": role}

    return launch


@contextlib.contextmanager
def stopped(daemon):
    daemon.freeze()
    yield
    daemon.process.send_signal(signal.SIGCONT)


def hand_over(cluster, producer, consumer, tokens):
    """Send the consumer a request before any block is written. Returns the tokens computed."""
    with stopped(cluster.node):
        prefill = producer.add(tokens)
        producer.run_until(prefill.request.is_finished)
        job = consumer.add(tokens, 40, params=prefill.params)
        assert is_kept_waiting(consumer, job)
    producer.drain()
    consumer.drain()
    return len(tokens) - job.cached_tokens


@pytest.mark.parametrize(
    ("kind", "pipeline", "ranks"), [("dense", "Mooncake", 2), ("mixed", "Cache|Mooncake", 1)]
)
def test_a_prompt_is_handed_over_and_counted(
    cluster, start, start_with_metrics, launch, template, pipeline, ranks
):
    producer = start(kv_transfer=launch(pipeline, "kv_producer"), ranks=ranks)
    consumer, front = start_with_metrics(launch(pipeline, "kv_consumer"), ranks=ranks)
    assert hand_over(cluster, producer, consumer, prompt(6 * template.block_size + 5)) == 5
    served, loaded = front.totals("mooncake_served_blocks", "load_blocks")
    assert served == loaded >= 6 * ranks
    assert front.totals("mooncake_stored_blocks", "handoff_missed") == [0, 0]
    assert front.value("mooncake_store_health") == 1


@pytest.mark.parametrize("kind", ["mixed"])
def test_files_that_are_given_up_cost_no_handoff_and_no_hit(
    cluster, start, start_with_metrics, launch, template
):
    producer = start(kv_transfer=launch("Mooncake", "kv_producer"))
    health = {"health_check_timeout_s": 2, "health_check_interval_s": 0.1}
    consumer, front = start_with_metrics(
        launch("Mooncake|Posix", "kv_consumer", store_health=health)
    )
    consumer.lookup_faults.inject("*", hang=True)
    lookups = consumer.scheduler.connector._store
    until(lambda: lookups.health().state is State.FAILING)
    tokens = prompt(6 * template.block_size + 5)
    assert hand_over(cluster, producer, consumer, tokens) == 5
    longer = consumer.answer(tokens + prompt(2 * template.block_size, seed=1))
    assert longer.cached_tokens == 6 * template.block_size
    assert [front.value(f"{tier}_store_health") for tier in ("mooncake", "posix")] == [1, 0]


@pytest.mark.parametrize("pipeline", ["Mooncake", "Cache|Mooncake"])
def test_loading_by_layer_needs_the_cache_stage(start, launch, caplog, pipeline):
    tokens = prompt(6 * BLOCK + 5)
    start(kv_transfer=launch("Mooncake")).answer(tokens)
    engine = start(kv_transfer=launch(pipeline, use_layerwise=True), use_layerwise=True)
    assert engine.answer(tokens).cached_tokens == 6 * BLOCK
    assert ("load by layer" in caplog.text) == (pipeline != "Mooncake")
    assert ("it needs the Cache stage in front" in caplog.text) == (pipeline == "Mooncake")
