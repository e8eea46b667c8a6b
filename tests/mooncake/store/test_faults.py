"""Each fault costs hits and nothing else, and the store recovers by itself."""

import itertools
import signal
import time

import pytest

from tests.mooncake.store.blocks import SIZE, dump, key, load, lookup, round_trips, start_load
from tests.waiting import until
from ucm_adapt.store import Outcome, State

OK, MISSING, FAILED = Outcome.OK, Outcome.MISSING, Outcome.FAILED
SHORT_TIMEOUTS = {"health_check_timeout_s": 1, "health_check_interval_s": 0.1}


def await_hits(writer, reader):
    fresh = itertools.count(1000)
    until(lambda: round_trips(writer, reader, next(fresh)))


def test_a_master_that_is_down_at_the_start_means_a_degraded_start(cluster, open_store, caplog):
    store = open_store(healthy=False, store_health=SHORT_TIMEOUTS, global_segment_size_gb=0.05)
    assert f"Mooncake at {cluster.address} is not answering" in caplog.text
    assert store.health().state is State.STALLED
    task, _ = start_load(store, [0])
    assert task.done() and task.outcomes() == [Outcome.DROPPED]
    cluster.master.start()
    await_hits(store, store)


@pytest.mark.parametrize("probes", [True, False])
def test_hits_return_with_a_master_that_was_killed(cluster, open_store, probes):
    cluster.start()
    store = open_store(store_health={"enabled": probes})
    assert round_trips(store, store, 0)
    cluster.master.kill()
    assert load(store, [0]).prefix() == 0
    until(lambda: store.health().state is State.STALLED)
    cluster.master.start()
    await_hits(store, store)
    assert lookup(store, [0]) == [MISSING]


def test_lent_memory_returns_with_a_master_that_was_killed(cluster, open_store):
    cluster.master.start()
    store = open_store(global_segment_size_gb=0.05)
    await_hits(store, store)
    cluster.master.kill()
    cluster.master.start()
    await_hits(store, store)


def test_a_master_that_hangs_is_given_up_and_keeps_its_blocks(cluster, open_store):
    cluster.start()
    store = open_store(store_health=SHORT_TIMEOUTS)
    assert round_trips(store, store, 0)
    cluster.master.freeze()
    assert load(store, [0], timeout=600).outcomes() == [FAILED]
    assert store.health().state is State.STALLED
    cluster.master.process.send_signal(signal.SIGCONT)
    until(lambda: load(store, [0]).prefix() == 1)


def test_hits_return_with_a_storage_node_that_was_killed(cluster, open_store):
    cluster.start()
    store = open_store()
    assert round_trips(store, store, 0)
    cluster.node.kill()
    assert load(store, [0]).error() == "a Mooncake storage node cannot be reached"
    assert store.health().state is State.FAILING
    cluster.node.start()
    until(lambda: round_trips(store, store, 0))


def test_a_read_from_a_node_that_hangs_ends_and_never_lands(cluster, open_store):
    cluster.start()
    store = open_store(store_health=SHORT_TIMEOUTS)
    assert dump(store, [0, 1]).prefix() == 2
    cluster.node.freeze()
    (late, target), (patient, _) = start_load(store, [0], timeout=0.2), start_load(store, [1])
    assert late.wait() and late.outcomes() == [Outcome.EXPIRED] and late.released()
    assert patient.wait() and patient.outcomes() == [FAILED]
    cluster.node.process.send_signal(signal.SIGCONT)
    await_hits(store, store)
    assert target == bytes(SIZE)


def test_closing_does_not_wait_for_a_call_that_hangs(cluster, open_store):
    cluster.start()
    store = open_store(store_health={"health_check_timeout_s": 3600})
    assert round_trips(store, store, 0)
    cluster.master.freeze()
    task, _ = start_load(store, [0], timeout=3600)
    assert not task.wait(0.2)
    started = time.monotonic()
    store.close(drain=0)
    assert time.monotonic() - started < 10  # Mooncake itself would give up after 30 s.
    assert task.outcomes() == [Outcome.CANCELLED]


@pytest.mark.parametrize("master_flags", [{"default_kv_lease_ttl": 300}])
def test_a_lease_that_ends_during_a_read_is_a_miss(cluster, open_store):
    cluster.start()
    store = open_store()
    assert round_trips(store, store, 0)
    cluster.node.freeze()
    task, target = start_load(store, [0])
    assert not task.wait(1.5)
    cluster.node.process.send_signal(signal.SIGCONT)
    assert task.wait() and "lease ended during the read" in task.error()
    assert target == bytes(SIZE)
    until(lambda: load(store, [0]).prefix() == 1)


@pytest.mark.parametrize("master_flags", [{"put_start_discard_timeout_sec": 2}])
def test_a_block_whose_writer_died_during_the_put_is_a_miss_until_rewritten(cluster, open_store):
    cluster.start()
    store = open_store()
    begin = f"print(store.batch_put_session_start([{key(0)!r}], [{SIZE}]), flush=True); input()"
    with cluster.client(begin) as writer:
        assert writer.stdout.readline() == "[0]\n"
        writer.kill()
    assert "another writer has an unfinished put" in dump(store, [0]).error()
    assert lookup(store, [0]) == load(store, [0]).outcomes() == [MISSING]
    until(lambda: round_trips(store, store, 0))


def test_damaged_values_are_misses_and_are_replaced(cluster, open_store):
    cluster.start()
    store = open_store()
    assert dump(store, range(6)).prefix() == 6
    damage = f"""
keys = {list(map(key, range(6)))}
good = list(map(store.get, keys))
bad = [good[0][:9000] + bytes([good[0][9000] ^ 1]) + good[0][9001:], good[1][:-4096],
       good[2] + bytes(4096), bytes(len(good[3])), good[5]]
for key, value in zip(keys, bad):
    assert store.remove(key, force=True) == 0 and store.put(key, value) == 0
"""
    with cluster.client(damage) as client:
        assert client.wait() == 0
    assert load(store, range(6)).outcomes() == [Outcome.DAMAGED] * 5 + [OK]
    assert lookup(store, range(6)) == [MISSING] * 5 + [OK]
    assert store.stats()["mooncake"].damaged_blocks == 5
    assert dump(store, range(6)).prefix() == load(store, range(6)).prefix() == 6


def test_files_serve_while_the_master_is_down_and_then_refill_mooncake(cluster, open_store, caplog):
    cluster.start()
    store = open_store("Mooncake|Posix")
    assert round_trips(store, store, 0)
    cluster.master.kill()
    assert load(store, [0]).prefix() == 1 and round_trips(store, store, 1)
    until(lambda: store.health().state is State.FAILING)
    assert lookup(store, [0, 1, 2]) == [OK, OK, MISSING]
    assert "is not answering; requests go on with the other stage" in caplog.text
    cluster.master.start()
    without_files = open_store()
    until(lambda: load(store, [0, 1]).prefix() == load(without_files, [0, 1]).prefix() == 2)
