"""Clients that have a capacity elect one collector through a file, and keep to that capacity."""

import contextlib
import itertools
import multiprocessing
import os
import re
import time

import pytest

from tests.nfs import cluster
from tests.nfs.hosts import Host, Prompt, finished
from tests.waiting import until
from ucm_adapt.store import State

CAPACITY = 16 << 20
LIMITED = {"posix_capacity_gb": CAPACITY / 2**30}
# This is longer than the time after which a lease that is not renewed is taken over.
TAKEOVER_S = 5
OPTIONS = pytest.mark.parametrize("options", [cluster.RECOMMENDED, "lookupcache=all"])


def lease(directory, key):
    """A field of the lease as the server has it, or 0."""
    with contextlib.suppress(FileNotFoundError):
        text = (directory / "ucm-adapt-collector" / "lease").read_text()
        if field := re.search(rf"^{key} (\d+)$", text, re.MULTILINE):
            return int(field[1])
    return 0


def used_bytes(directory):
    total = 0
    for file in directory.glob("ucm-adapt-v2/*/*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def overfill(hosts, directory, capacity=CAPACITY):
    """The hosts save twice the capacity between them. Returns the most that was stored."""
    peak, saved, seeds = 0, 0, itertools.count(time.time_ns())
    while saved < 2 * capacity:
        prompts = [Prompt(4, next(seeds)) for _ in hosts]
        tasks = [each.start_save(prompt) for each, prompt in zip(hosts, prompts, strict=True)]
        for task, prompt in zip(tasks, prompts, strict=True):
            assert finished(task).prefix() == prompt.blocks, task.error()
            saved += len(prompt.kv)
        peak = max(peak, used_bytes(directory))
    hosts[0].load(prompts[-1])
    return peak


def evicted(host):
    return host.store.collector_stats().evicted_files


@OPTIONS
def test_one_of_two_clients_collects_and_both_keep_the_capacity(host, directory, options):
    first = host(options, **LIMITED)
    holder = until(lambda: lease(directory, "holder"))
    second = host(options, **LIMITED)
    until(lambda: lease(directory, "processes") == 2)
    time.sleep(TAKEOVER_S)
    assert 0.9 * CAPACITY < overfill([first, second], directory) <= 1.05 * CAPACITY
    assert until(lambda: lease(directory, "holder")) == holder
    assert evicted(first) > 0 == evicted(second)


def test_a_client_takes_the_lease_of_another_users_killed_process(mount, host, directory):
    client = mount()
    os.chown(directory, 0, cluster.NOBODY)
    os.chmod(directory, 0o2770)

    def collect():
        os.setgroups([cluster.NOBODY])
        os.setgid(3001)
        os.setuid(3001)
        with Host(client, **LIMITED) as doomed:
            doomed.save(Prompt(4))
            time.sleep(600)

    process = multiprocessing.get_context("fork").Process(target=collect, daemon=True)
    process.start()
    holder = until(lambda: lease(directory, "holder"))
    until(lambda: all(file.exists() for file in Prompt(4).files(directory)))
    survivor = host(**LIMITED)
    until(lambda: lease(directory, "processes") == 2)
    process.kill()
    process.join()
    until(lambda: lease(directory, "holder") not in (0, holder))
    assert overfill([survivor], directory) <= 1.05 * CAPACITY
    assert not any(file.exists() for file in Prompt(4).files(directory))


def test_the_capacity_still_holds_after_the_server_restarts(host, directory):
    hosts = [host(**LIMITED), host(**LIMITED)]
    until(lambda: lease(directory, "processes") == 2)
    with cluster.server_down():
        for each in hosts:
            each.reaches(State.STALLED)
    for each in hosts:
        each.reaches(State.OK)
    assert overfill(hosts, directory) <= 1.05 * CAPACITY


class TestAnExportThatIsSmallerThanTheCapacity:
    MEGABYTES = 32

    @pytest.fixture
    def export(self, server):
        with cluster.export(self.MEGABYTES) as path:
            yield path

    def test_the_collector_evicts_before_the_export_is_full(self, host, directory):
        hosts = [host(posix_capacity_gb=1), host(posix_capacity_gb=1)]
        overfill(hosts, directory, self.MEGABYTES << 20)
        assert 0 < until(lambda: lease(directory, "limit_bytes")) < self.MEGABYTES << 20
