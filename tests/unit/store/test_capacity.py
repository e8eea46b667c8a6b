"""The capacity of a directory that real processes share, and what the log and metrics say of it."""

import contextlib
import logging
import multiprocessing
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from tests.waiting import until
from ucm_adapt.metrics import Metrics, StoreMeter
from ucm_adapt.sizes import GIB
from ucm_adapt.store import Faults, Memory, Outcome, Partition, State, Store, StoreConfig

FILE_BYTES = 8192
MEMORY = Memory.from_buffer(bytearray(8), [8])
SPAWN = multiprocessing.get_context("spawn")


def open_store(root, files, faults=None, **settings):
    capacity = files * FILE_BYTES / GIB
    settings = {"store_pipeline": "Posix", "io_direct": False} | settings
    return Store(StoreConfig([root], posix_capacity_gb=capacity, **settings), faults=faults)


def save(store, files, timeout=None):
    hashes = [os.urandom(32) for _ in range(files)]
    task = store.dump(Partition(bytes(16)), hashes, MEMORY, [0] * files, timeout=timeout)
    task.wait()
    return task


def stored(root):
    return len(list(root.glob("ucm-adapt-v?/*/???/[!.]*")))


def holder(root):
    """The id of the process that holds the lease, or None."""
    with contextlib.suppress(FileNotFoundError):
        text = (root / "ucm-adapt-collector" / "lease").read_text()
        return next(iter(re.findall(r"^holder ([1-9]\d*)$", text, re.MULTILINE)), None)


def serve(root, files, connection, user):
    if user is not None:
        os.setgroups([root.stat().st_gid])
        os.setgid(user)
        os.setuid(user)
    os.umask(0o077)
    with open_store(root, files) as store:
        while count := connection.recv():
            task = save(store, count)
            connection.send((task.count(Outcome.OK), task.error(), store.collector_stats()))


class Server:
    """A process with a store, which saves when it is told to."""

    def __init__(self, root, files, user=None):
        self._connection, other_end = SPAWN.Pipe()
        self.process = SPAWN.Process(target=serve, args=(root, files, other_end, user))
        self.process.start()

    def save(self, files):
        """Saves that many new files, and returns the process's `CollectorStats`."""
        self._connection.send(files)
        assert self._connection.poll(60)
        *result, stats = self._connection.recv()
        assert result == [files, ""]
        return stats


@pytest.fixture
def start():
    servers = []

    def start(*arguments):
        servers.append(Server(*arguments))
        servers[-1].save(1)
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.join()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_another_process_collects_when_the_collector_is_killed_or_frozen(tmp_path, start, fate):
    first = start(tmp_path, 200)
    lost = until(lambda: holder(tmp_path))
    second = start(tmp_path, 200)
    second.save(190)
    os.kill(first.process.pid, fate)
    assert second.save(100).evicted_files > 80
    assert until(lambda: holder(tmp_path)) != lost
    assert 180 <= stored(tmp_path) <= 210
    if fate == signal.SIGSTOP:
        os.kill(first.process.pid, signal.SIGCONT)
        first.save(50)
        until(lambda: stored(tmp_path) <= 200)
        assert stored(tmp_path) >= 180


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run processes as two other users")
def test_two_users_of_one_group_share_the_lease_and_evict_each_others_files(start):
    # No other user can reach pytest's own temporary directories.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        os.chown(root := Path(name), 0, 5000)
        root.chmod(0o2770)
        first = start(root, 100, 5001)
        lost = until(lambda: holder(root))
        second = start(root, 100, 5002)
        second.save(150)
        first.save(150)
        first.process.kill()
        assert second.save(150).evicted_files > 100
        assert until(lambda: holder(root)) != lost
        assert 90 <= stored(root) <= 105
        second.process.kill()


def test_evictions_are_logged_at_most_once_a_minute(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ucm_adapt")

    def logged():
        return [int(count) for count in re.findall(r"INFO.* evicted (\d+) files", caplog.text)]

    with open_store(tmp_path, 50) as store:
        save(store, 60)
        until(logged)
        save(store, 60)
        assert len(logged()) == 1
    evicted = 120 - stored(tmp_path)
    until(lambda: sum(logged()) == evicted)
    assert "which is its capacity" in caplog.text and "WARNING" not in caplog.text


def test_the_metrics_have_the_evictions_and_the_limit(tmp_path):
    with open_store(tmp_path, 0) as earlier:
        save(earlier, 30)
    with open_store(tmp_path, 10) as store:
        until(lambda: store.collector_stats()[:4] == (21, 21 * FILE_BYTES, 0, 10 * FILE_BYTES))
        StoreMeter(store, metrics := Metrics()).read()
    assert metrics.level("posix_store_limit_bytes") == 10 * FILE_BYTES
    counts = metrics.take()["counts"]
    assert counts["posix_evicted_files_total"] == 21
    assert counts["posix_evicted_bytes_total"] == 21 * FILE_BYTES


def test_expired_files_are_counted_and_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ucm_adapt")
    with open_store(tmp_path, 0) as earlier:
        save(earlier, 3)
    with open_store(tmp_path, 0, max_age_hours=1e-4) as store:
        until(lambda: store.collector_stats().expired_files == 3)
        StoreMeter(store, metrics := Metrics()).read()
    assert metrics.take()["counts"]["posix_expired_files_total"] == 3
    until(lambda: "files that were unused for max_age_hours" in caplog.text)


def test_servers_that_disagree_on_the_capacity_log_both_values(tmp_path, caplog):
    with open_store(tmp_path, 2**17) as small, open_store(tmp_path, 2**18) as large:
        until(lambda: small.finished() or large.finished() or caplog.text.count("another") == 2)
    assert "this one has 1 GiB, and another has 2 GiB; the smallest applies" in caplog.text
    assert "this one has 2 GiB, and another has 1 GiB; the smallest applies" in caplog.text


@pytest.mark.parametrize("pipeline", ["Posix", "Cache|Posix"])
def test_a_save_that_expires_behind_the_collector_says_so(tmp_path, pipeline):
    with open_store(tmp_path, 0) as unlimited:
        save(unlimited, 190)
    with open_store(tmp_path, 200, faults := Faults(), store_pipeline=pipeline) as store:
        # A survey can miss the files that are written while it runs.
        until(lambda: store.stats()["posix"].used_bytes == 190 * FILE_BYTES)
        faults.inject("unlink", hang=True)
        task = save(store, 50, timeout=2)
        assert task.count(Outcome.EXPIRED) >= 20  # so the store is at most a tenth too large
        assert "waiting for the collector" in task.error()
        assert store.health() == (State.FAILING, f"saves are being lost: {task.error()}")
        faults.heal()
