"""The counters that `Store.stats` reports for each stage."""

import errno
import threading
import time

import pytest

from tests.block_files import block_files
from tests.unit.store.test_store import DATA, HASHES, PARTITION, PARTS, dump
from tests.waiting import until
from ucm_adapt.store import Faults, Memory, StageStats, Store, StoreConfig

BLOCK = sum(PARTS)
ABSENT = bytes(32)


def load(store, hashes, **options):
    memory = Memory.from_buffer(bytearray(len(DATA)), PARTS)
    store.load(PARTITION, hashes, memory, range(len(hashes)), **options).wait()


def test_each_tier_counts_what_it_served_itself(tmp_path):
    with Store(StoreConfig([tmp_path], store_pipeline="Cache|Posix")) as store:
        dump(store).wait()
        assert store.stats()["cache"].used_bytes == 3 * 8192
        store.clear_cache()
        load(store, HASHES[:1])
        load(store, HASHES[:2])
        store.lookup(PARTITION, [*HASHES, ABSENT]).wait()
    assert store.stats() == {
        "cache": StageStats(4, 2, 1, BLOCK, 3, 3 * BLOCK, 0, 0, 2 * 8192, store.cache_bytes),
        "posix": StageStats(2, 1, 2, 2 * BLOCK, 3, 3 * BLOCK),
    }


def test_a_dump_without_write_through_reaches_only_the_memory_tier(tmp_path):
    with Store(StoreConfig([tmp_path], store_pipeline="Cache|Posix")) as store:
        task = dump(store, write_through=False)
        assert task.wait() and task.prefix() == 3
        load(store, HASHES)
    assert store.stats()["cache"].loaded_blocks == 3 and not block_files(tmp_path)
    without_tier = Store(StoreConfig([tmp_path], store_pipeline="Posix"))
    with without_tier as store, pytest.raises(ValueError, match="Cache stage"):
        dump(store, write_through=False)


def test_a_block_counts_once_however_it_is_saved_and_loaded(tmp_path):
    with Store(StoreConfig([tmp_path], store_pipeline="Posix")) as store:
        for part in range(2):
            dump(store).wait()
            load(store, HASHES[:1], parts=range(part, part + 1))
    assert store.stats() == {"posix": StageStats(0, 0, 1, BLOCK, 3, 3 * BLOCK)}


def test_damage_and_errors_are_counted(tmp_path):
    faults = Faults()
    with Store(StoreConfig([tmp_path], store_pipeline="Posix"), faults=faults) as store:
        dump(store).wait()
        block_files(tmp_path)[0].write_bytes(b"rubbish")
        load(store, HASHES)
        faults.inject("read", error=errno.EIO)
        load(store, HASHES)
    stats = store.stats()["posix"]
    assert (stats.loaded_blocks, stats.damaged_blocks, stats.errors) == (2, 1, 2)


def test_another_thread_sees_a_capped_directory_fill(tmp_path):
    def watch():
        deadline = time.monotonic() + 20
        while store.stats()["posix"].used_bytes < 3 * 12288 and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(store.stats()["posix"])

    seen = []
    config = StoreConfig([tmp_path], store_pipeline="Posix", posix_capacity_gb=1)
    with Store(config) as store:
        watcher = threading.Thread(target=watch)
        watcher.start()
        dump(store).wait()
        watcher.join()
    assert (seen[0].used_bytes, seen[0].capacity_bytes) == (3 * 12288, config.capacity_bytes)


def test_an_idle_memory_tier_frees_expired_blocks():
    with Store(StoreConfig((), store_pipeline="Cache", max_age_hours=0.05 / 3600)) as store:
        dump(store).wait()
        assert until(lambda: store.health() and not store.stats()["cache"].used_bytes, seconds=5)
