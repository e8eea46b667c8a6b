"""The settings for eviction, and the file in which the learned policy outlasts a restart."""

import hashlib
import os
import threading
import time

import pytest

from tests.block_files import block_files
from tests.waiting import until
from ucm_adapt.config import read_mapping
from ucm_adapt.errors import ConfigError
from ucm_adapt.store import Memory, Partition, Store, StoreConfig, Use, names, policy_state

PARTITION = Partition(bytes(range(16)))
MEMORY = Memory.from_buffer(bytearray(8), [8])
CHAINS = [[hashlib.sha256(b"%d %d" % (c, b)).digest() for b in range(4)] for c in range(30)]


def config(directory, **changes):
    """A memory tier of 80 pages of 4 KiB, which holds two thirds of the 120 blocks in `CHAINS`."""
    settings = {"cache_policy_directory": str(directory), **changes}
    return StoreConfig((), store_pipeline="Cache", cache_buffer_capacity_gb=80 / 2**18, **settings)


def loop(store, rounds):
    """Request every chain in turn, `rounds` times, as an engine would. Returns the blocks hit."""
    hits = 0
    for chain in CHAINS * rounds:
        found, now = store.lookup(PARTITION, chain, prefix=True), time.time_ns()
        found.wait()
        hits += (hit := found.prefix())
        store.load(PARTITION, chain[:hit], MEMORY, [0] * hit, use=Use(now)).wait()
        store.dump(PARTITION, chain[hit:], MEMORY, [0] * (4 - hit), use=Use(now, hit)).wait()
    return hits


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ucm-adapt-v1" / PARTITION.namespace.hex() / "lessons"


def test_lru_never_hits_on_a_loop_and_saves_no_state(tmp_path):
    with Store(config(tmp_path, cache_policy="lru")) as store:
        assert loop(store, 40) == 0
    assert not list(tmp_path.iterdir())


def test_a_hybrid_model_with_only_memory_gets_lru(tmp_path, caplog):
    with Store(StoreConfig([tmp_path]), hybrid=True) as store:
        assert store.config.uses_learned_policy and not caplog.text
    with Store(config(tmp_path), hybrid=True) as store:
        assert loop(store, 40) == 0
    assert "cache_policy is lru" in caplog.text


def test_what_was_learned_outlasts_a_restart(tmp_path, path, caplog):
    caplog.set_level("INFO", "ucm_adapt")
    with Store(config(tmp_path)) as store:
        assert loop(store, 5) == 0
        assert loop(store, 35) > 500
    until(path.exists)
    with Store(config(tmp_path)) as store:
        store.touch(PARTITION, [])
        until(lambda: f"goes on from {path}" in caplog.text)
        assert loop(store, 5) > 150


def test_format_2_goes_on_from_format_1s_file_and_then_from_its_own(tmp_path, path, caplog):
    caplog.set_level("INFO", "ucm_adapt")
    with Store(config(tmp_path)) as store:
        loop(store, 40)
    until(path.exists)
    old, own = path.read_bytes(), tmp_path / "ucm-adapt-v2" / bytes(16).hex() / "lessons"
    for source in (path, own):
        with Store(config(tmp_path)) as store:
            store.resume_policy(bytes(16), PARTITION.namespace)
            until(lambda source=source: f"goes on from {source}" in caplog.text)
            assert loop(store, 5) > 150
        until(own.exists)
    assert path.read_bytes() == old


@pytest.mark.parametrize("create", [lambda path: path.write_bytes(b"\xff" * 17440), os.mkfifo])
def test_a_bad_file_is_named_and_replaced_without_a_close(
    tmp_path, path, caplog, monkeypatch, create
):
    monkeypatch.setattr(policy_state, "SAVE_EVERY_S", 0.01)
    path.parent.mkdir(parents=True)
    create(path)
    with Store(config(tmp_path)) as store:
        assert loop(store, 40) > 500
        until(lambda: path.is_file() and path.read_bytes().startswith(b"UCMLESSONS 1"))
    assert f"starts afresh, since it cannot use {path}" in caplog.text


def test_a_stuck_mount_holds_up_neither_requests_nor_the_close(tmp_path, monkeypatch):
    unstuck = threading.Event()
    monkeypatch.setattr(policy_state, "_restore", lambda *_: unstuck.wait() and None)
    with Store(config(tmp_path)) as store:
        assert loop(store, 40) > 500
    unstuck.set()


def test_a_save_that_fails_is_reported(tmp_path, caplog):
    (tmp_path / names.TOP).touch()
    with Store(config(tmp_path)) as store:
        loop(store, 10)
    until(lambda: "cannot save what the cache policy has learned" in caplog.text)


def test_the_directory_has_to_exist_and_defaults_to_the_stores(tmp_path):
    with pytest.raises(ConfigError, match=r"cache_policy_directory: .*absent.* does not exist"):
        Store(config(tmp_path / "absent"))
    assert StoreConfig(["/b", "/a"]).policy_state_root == "/a"
    assert StoreConfig(["/a"]).for_lookups().policy_state_root is None


def test_a_scheduler_misses_an_expired_block(tmp_path):
    settings = read_mapping({"storage_backends": str(tmp_path), "max_age_hours": 1.5}).store
    with Store(settings) as store:
        store.dump(PARTITION, CHAINS[0][:1], MEMORY, [0])
    with Store(settings.for_lookups()) as store:
        for minutes, hits in ((85, 1), (95, 0)):
            os.utime(*block_files(tmp_path), (time.time() - 60 * minutes,) * 2)
            found = store.lookup(PARTITION, CHAINS[0], prefix=True, timeout=60)
            assert found.wait() and found.prefix() == hits


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"store_pipeline": "Posix", "cache_policy": "lru"}, "has no Cache stage"),
        ({"cache_policy": "lru", "cache_policy_directory": "/"}, "lru learns nothing"),
        (
            {
                "store_pipeline": "Mooncake|Posix",
                "master_server_address": "a:1",
                "max_age_hours": 1,
            },
            "max_age_hours in the Mooncake stage has no effect",
        ),
    ],
)
def test_a_setting_without_effect_is_warned_about(settings, warning):
    (found,) = read_mapping({"storage_backends": "/mnt", **settings}).warnings
    assert warning in found
