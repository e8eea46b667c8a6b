"""The server stops and starts again, or the mount goes. The mounts are `hard`, as by default."""

import contextlib
import multiprocessing
import os

import pytest

from tests.nfs import cluster
from tests.nfs.hosts import Host, Prompt, finished
from tests.waiting import until
from ucm_adapt.store import HealthConfig, Outcome, State

HEALTH = HealthConfig(health_check_interval_s=0.1, health_check_timeout_s=1, initial_cooldown_s=0.1)
STORED, UNSAVED = Prompt(2), Prompt(2, seed=1)


def test_the_breaker_opens_while_the_server_is_down_and_hits_return_after_it(host, directory):
    idle, busy = host(store_health=HEALTH), host(store_health=HEALTH)
    idle.save(STORED)
    into = bytearray(len(STORED.kv))
    reading = busy.hold("read", lambda: busy.start_load(STORED, into))
    writing = busy.hold("write", lambda: busy.start_save(UNSAVED))
    with cluster.server_down():
        busy.faults.heal()
        for each in (idle, busy):
            each.reaches(State.STALLED)
            assert each.store.health().detail == "storage is not answering"
        for task in (reading, writing, idle.start_lookup(STORED), idle.start_save(UNSAVED)):
            assert task.done()
            assert set(task.counts()) == {Outcome.DROPPED}

    for each in (idle, busy):
        each.reaches(State.OK)
        assert each.find(STORED) == STORED.blocks
        each.load(STORED)
    assert not any(into), "a read that was given up has landed in the engine's memory"
    busy.save(UNSAVED)
    idle.load(UNSAVED)
    until(lambda: not list(directory.rglob(".tmp-*")))
    assert (idle.errors(), busy.errors()) == (0, 0)


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "buffered"])
def test_a_store_closes_while_its_reads_and_writes_wait_for_the_server(mount, direct):
    client, fork = mount(), multiprocessing.get_context("fork")
    in_flight, is_down, closed = fork.Event(), fork.Event(), fork.Event()

    def serve():
        with Host(client, store_health=HEALTH, io_direct=direct) as host:
            host.save(STORED)
            host.hold("read", lambda: host.start_load(STORED, bytearray(len(STORED.kv))))
            host.hold("write", lambda: host.start_save(UNSAVED))
            in_flight.set()
            is_down.wait()
            host.faults.heal()
            host.reaches(State.STALLED)
        closed.set()

    process = fork.Process(target=serve)
    process.start()
    assert in_flight.wait(60)
    with cluster.server_down():
        is_down.set()
        assert closed.wait(30)
        # The kernel lets no process end, even by SIGKILL, while it closes a file with dirty pages.
        process.join(30 if direct else 1)
        assert process.exitcode == (0 if direct else None)
    process.join(120)
    assert process.exitcode == 0


def test_a_store_starts_degraded_while_the_server_is_down(mount, caplog):
    client = mount(f"{cluster.RECOMMENDED},actimeo=0")
    with contextlib.ExitStack() as stack:
        with cluster.server_down():
            host = stack.enter_context(Host(client, store_health=HEALTH))
            assert "is not answering" in caplog.text
            host.reaches(State.STALLED)
        host.reaches(State.OK)
        host.save(STORED)


def test_nothing_is_written_beneath_a_mount_that_has_gone_and_hits_return_with_it(host):
    writer = host(store_health=HEALTH)
    writer.save(STORED)
    # A plain `umount` fails while the probe is in a call, and for good if a file is kept open.
    until(lambda: os.system(f"umount {writer.client.path}") == 0)
    assert finished(writer.start_save(UNSAVED)).count(Outcome.OK) == 0
    writer.reaches(State.STALLED)
    assert not list(writer.client.path.iterdir())
    writer.client.mount()
    writer.reaches(State.OK)
    writer.load(STORED)
