"""A mount goes from under a running store and comes back. Nothing lands on the disk beneath."""

import math
import os
import subprocess
import sys
import time

import pytest

from tests.mounts.fuse_mount import Mount
from tests.unit.store.test_cache_policy import PARTITION, loop
from tests.waiting import until
from ucm_adapt.keys import Chain
from ucm_adapt.store import (
    Faults,
    HealthConfig,
    Memory,
    Outcome,
    State,
    Store,
    StoreConfig,
    markers,
    mounts,
)
from ucm_adapt.traces import BLOCK_TOKENS, Recorder

MEMORY = Memory.from_buffer(bytearray(8), [8])
QUICK = HealthConfig(health_check_interval_s=0.02, initial_cooldown_s=0)
UNPROBED = HealthConfig(enabled=False)


def open_store(*roots, health=QUICK, faults=None, **settings):
    settings = {"store_pipeline": "Posix", "io_direct": False, "store_health": health} | settings
    return Store(StoreConfig(roots, **settings), faults=faults)


def begin_save(store, numbers):
    hashes = [bytes([number]) * 32 for number in numbers]
    return store.dump(PARTITION, hashes, MEMORY, [0] * len(hashes))


def save(store, *numbers):
    task = begin_save(store, numbers)
    task.wait()
    return set(task.outcomes())


def becomes(store, state):
    return until(lambda: store.health().state is state, seconds=10)


def files_under(directory):
    return list(directory.rglob("*"))


@pytest.fixture
def mount(store, tmp_path):
    with Mount(store, tmp_path / "a mount") as mount:  # /proc's mountinfo escapes the space.
        yield mount


@pytest.mark.parametrize("lazily", [False, True])
def test_storage_is_given_up_until_the_mount_is_back(mount, store, tmp_path, lazily):
    with open_store(mount.point) as opened:
        assert save(opened, 1) == {Outcome.OK}
        device = mount.point.stat().st_dev
        mount.unmount(lazily)
        assert Outcome.OK not in save(opened, 2)
        assert becomes(opened, State.STALLED)
        assert opened.health().detail == f"cannot reach {mount.point}: its mount has gone"
        assert save(opened, 3) == {Outcome.DROPPED}
        assert not files_under(mount.point)

        with Mount(store, tmp_path / "takes the device number"), Mount(store, mount.point):
            assert mount.point.stat().st_dev != device
            assert becomes(opened, State.OK)
            found = opened.lookup(PARTITION, [bytes([1]) * 32])
            assert found.wait() and found.prefix() == 1
            assert save(opened, 4) == {Outcome.OK}
        assert becomes(opened, State.STALLED)


@pytest.mark.parametrize("named", ["directly", "by a link", "by a directory that both have"])
def test_no_probe_is_needed_to_keep_writes_off_the_disk_beneath(store, tmp_path, named):
    point = root = tmp_path / "mount"
    (point / "kv").mkdir(parents=True)
    (store / "kv").mkdir()
    if named == "by a link":
        (root := tmp_path / "link").symlink_to(point)
    elif named != "directly":
        root = point / "kv"
    with Mount(store, point) as mount, open_store(root, health=UNPROBED) as opened:
        mount.unmount()
        assert save(opened, 1) == {Outcome.FAILED}
        assert opened.health().state is State.FAILING
    assert files_under(point) == [point / "kv"]


@pytest.mark.parametrize("operation", ["mkdir", "open", "write", "rename"])
def test_a_write_that_is_under_way_does_not_land_beneath(mount, operation):
    with open_store(mount.point, health=UNPROBED, faults=(faults := Faults())) as opened:
        faults.inject(operation, hang=True)
        task = begin_save(opened, [1])
        until(lambda: faults.calls(operation))
        mount.unmount(lazily=True)
        faults.heal()
        task.wait()
    assert not files_under(mount.point)


def test_losing_one_of_several_directories_stalls_the_storage(mount, store, tmp_path):
    (local := tmp_path / "local").mkdir()
    with open_store(local, mount.point) as opened:
        mount.unmount()
        save(opened, *range(16))
        assert becomes(opened, State.STALLED) and str(mount.point) in opened.health().detail
        assert not files_under(mount.point)


def test_a_mount_beneath_ours_is_not_taken_for_it(mount, store, tmp_path):
    (upper := tmp_path / "upper").mkdir()
    with Mount(upper, mount.point) as ours, open_store(mount.point) as opened:
        ours.unmount()
        assert Outcome.OK not in save(opened, 1)
        assert becomes(opened, State.STALLED)
    assert not files_under(store)


def test_a_mount_that_was_stuck_from_the_start_is_still_noticed_when_it_goes(mount):
    mount.delay(math.inf)
    health = HealthConfig(enabled=False, health_check_timeout_s=0.2)
    with open_store(mount.point, health=health) as opened:
        mount.unmount(lazily=True)
        assert save(opened, 1) == {Outcome.FAILED}
    assert not files_under(mount.point)


def test_small_files_stay_off_the_disk_beneath(mount, caplog):
    settings = {"store_pipeline": "Cache|Posix", "cache_buffer_capacity_gb": 80 / 2**18}
    with open_store(mount.point, **settings) as opened:
        trace = Recorder(str(mount.point / "traces"), 1 << 20)
        mount.unmount(lazily=True)
        mounts.write_manifest(opened.config, PARTITION.namespace, "{}")
        assert markers.write_markers(opened.config) == {}
        trace.begin(Chain(PARTITION.namespace, BLOCK_TOKENS, None), [1]).output_length = 1
        trace.close(10)
        loop(opened, 10)
    until(lambda: "cannot save what the cache policy has learned" in caplog.text, seconds=10)
    assert "manifest" in caplog.text and "its mount has gone" in caplog.text
    assert not files_under(mount.point)


def test_the_policys_own_directory_is_watched_too(mount, caplog):
    settings = {"store_pipeline": "Cache", "cache_buffer_capacity_gb": 80 / 2**18}
    with open_store(cache_policy_directory=str(mount.point), **settings) as opened:
        mount.unmount()
        loop(opened, 10)
    until(lambda: "its mount has gone" in caplog.text, seconds=10)
    assert not files_under(mount.point)


def test_files_beneath_are_not_expired(store, tmp_path):
    (point := tmp_path / "mount").mkdir()
    with open_store(point) as earlier:
        save(earlier, 1)
    (block,) = (path for path in files_under(point) if path.is_file())
    os.utime(block, (0, 0))
    with Mount(store, point) as mount, open_store(point, max_age_hours=1e-4):
        mount.unmount()
        time.sleep(2.5)  # The store sweeps for expired blocks once a second.
    assert block.exists()


def test_a_directory_that_is_made_again_on_the_same_mount_is_used(mount):
    (root := mount.point / "kv").mkdir()
    with open_store(root) as opened:
        root.rename(mount.point / "old")
        assert becomes(opened, State.STALLED)
        assert not root.exists()
        root.mkdir()
        assert becomes(opened, State.OK) and save(opened, 1) == {Outcome.OK}


@pytest.mark.parametrize("how", ["-t tmpfs none", "--bind ."])
def test_the_kernels_own_mounts_go_and_come_back(store, tmp_path, how):
    """A bind mount is the hard case, since it has the device number of the disk beneath."""
    (point := tmp_path / "mount").mkdir()
    program = f"from {__name__} import go_and_come_back as run; run({how!r}, {str(point)!r})"
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    paths = {"PYTHONPATH": os.getcwd()}
    subprocess.run(
        [*private, sys.executable, "-c", program], cwd=store, env=os.environ | paths, check=True
    )
    assert not files_under(point)


def go_and_come_back(how, point):
    mount = ["mount", *how.split(), point]
    subprocess.run(mount, check=True)
    with open_store(point) as opened:
        for number in range(2):
            assert becomes(opened, State.OK) and save(opened, number) == {Outcome.OK}
            until(lambda: subprocess.run(["umount", point], check=False).returncode == 0)
            assert Outcome.OK not in save(opened, 9) and becomes(opened, State.STALLED)
            subprocess.run(mount, check=True)
