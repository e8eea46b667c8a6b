"""A store with a capacity on a real file system that is too small for it, or is read-only.

Each test runs in a process of its own, which has a private tmpfs.
"""

import contextlib
import errno
import functools
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.unit.store.test_capacity import FILE_BYTES, Server, holder, open_store, save, stored
from tests.waiting import until
from ucm_adapt.store import Outcome, State

DISK_FILES = 1024
AMPLE = 100 * DISK_FILES


def on_a_tmpfs(options=f"size={DISK_FILES * FILE_BYTES}"):
    """Makes a test of a function that takes the mount point and the list of logged warnings."""

    def decorate(scenario):
        def test(tmp_path):
            program = f"import {__name__} as m; m.{scenario.__name__}.run({str(tmp_path)!r})"
            private = ["unshare", "--user", "--map-root-user", "--mount"]
            environment = os.environ | {"PYTHONPATH": os.getcwd()}
            subprocess.run([*private, sys.executable, "-c", program], env=environment, check=True)
            assert not list(tmp_path.iterdir())

        test.run = functools.partial(run, scenario, options)
        return test

    return decorate


def run(scenario, options, point):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", point], check=True)
    warnings = []
    logging.getLogger("ucm_adapt").addFilter(lambda r: warnings.append(r.getMessage()) or True)
    scenario(Path(point), warnings)


def fill(path):
    """Takes all the free space, as another program would."""
    with open(path, "ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(4096))
        except OSError as error:
            assert error.errno == errno.ENOSPC


@on_a_tmpfs()
def test_a_disk_that_fills_first_is_warned_of_at_start_up_and_no_save_is_lost(root, warnings):
    with open_store(root, AMPLE) as store, contextlib.ExitStack() as cleanup:
        until(lambda: warnings)
        assert "has room for a store of only 0.007" in warnings[0]
        assert "posix_capacity_gb is 0.78" in warnings[0]
        other = Server(root, AMPLE)
        cleanup.callback(other.process.kill)
        for _ in range(6):
            assert save(store, 200).counts() == {Outcome.OK: 200}
            other.save(200)
        assert 0.85 * DISK_FILES < stored(root) < DISK_FILES
        assert store.health().state is State.OK


@on_a_tmpfs(f"nr_inodes={DISK_FILES + 4096}")
def test_a_disk_that_runs_out_of_inodes_goes_on_saving(root, warnings):
    for fan in range(4096):
        (root / "ucm-adapt-v1" / bytes(16).hex() / f"{fan:03x}").mkdir(parents=True)
    with open_store(root, DISK_FILES * 3 // 2) as store:
        assert save(store, 2 * DISK_FILES).counts() == {Outcome.OK: 2 * DISK_FILES}
        assert stored(root) > 0.8 * DISK_FILES


@on_a_tmpfs()
def test_a_disk_too_full_for_the_lease_is_evicted_from_all_the_same(root, warnings):
    with open_store(root, 0) as unlimited:
        assert "No space left" in save(unlimited, 2 * DISK_FILES).error()
    fill(root / "rest")
    with open_store(root, AMPLE) as store:
        until(lambda: holder(root) and stored(root) < 0.96 * DISK_FILES)
        assert save(store, 500).counts() == {Outcome.OK: 500}
        assert stored(root) > 0.8 * DISK_FILES


@on_a_tmpfs()
def test_a_program_that_takes_every_free_byte_does_not_empty_the_store(root, warnings):
    with open_store(root, AMPLE) as store:
        save(store, 500)
        for _ in range(150):
            fill(root / "runaway")
            time.sleep(0.02)
        assert 250 <= stored(root) < 500
        (root / "runaway").unlink()
        until(lambda: save(store, 100).counts() == {Outcome.OK: 100})


@on_a_tmpfs()
def test_a_read_only_mount_fails_saves_at_once_and_collects_when_it_is_writable(root, warnings):
    with open_store(root, 0) as unlimited:
        save(unlimited, 100)
    subprocess.run(["mount", "--bind", root, root], check=True)
    subprocess.run(["mount", "-o", "remount,bind,ro", root], check=True)
    with open_store(root, 50) as store:
        task = save(store, 20)
        assert task.counts() == {Outcome.FAILED: 20} and "Read-only" in task.error()
        assert stored(root) == 100 and not warnings
        subprocess.run(["mount", "-o", "remount,bind,rw", root], check=True)
        until(lambda: stored(root) <= 50)


@on_a_tmpfs()
def test_the_collector_writes_nothing_beneath_a_mount_that_has_gone(root, warnings):
    with open_store(root, 50) as store:
        save(store, 60)
        until(lambda: subprocess.run(["umount", root], check=False).returncode == 0)
        assert Outcome.OK not in save(store, 5).counts()
        time.sleep(1)  # The lease is renewed twice a second.
        assert not list(root.iterdir())
        subprocess.run(["mount", "-t", "tmpfs", "none", root], check=True)
        until(lambda: holder(root) and store.health().state is State.OK)
        assert save(store, 100).counts() == {Outcome.OK: 100}
        until(lambda: 45 <= stored(root) <= 50)
