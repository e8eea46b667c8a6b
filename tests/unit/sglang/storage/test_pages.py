"""Lookups, loads and saves of HiCache's pages, on a real store and with no engine."""

import hashlib
import math
import os
import threading

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.block_files import block_files, flip_a_byte
from tests.waiting import until
from ucm_adapt.metrics import catalogue
from ucm_adapt.sglang import hits
from ucm_adapt.sglang.storage.pages import KV, Pages, Pool
from ucm_adapt.store import Faults, Memory, Store, StoreConfig

PAGE_SIZE, PAGE_BYTES = 4, 4096
KEYS = [hashlib.sha256(bytes([i])).hexdigest() for i in range(4)]


def indices(*pages):
    """Returns the host indices of the tokens in these pages of the pool."""
    return [page * PAGE_SIZE + token for page in pages for token in range(PAGE_SIZE)]


@pytest.fixture
def host():
    """A host pool of eight pages, in which page `n` is filled with the byte `n + 1`."""
    return bytearray(b"".join(bytes([page + 1]) * PAGE_BYTES for page in range(8)))


@pytest.fixture
def faults():
    return Faults()


@pytest.fixture
def stop():
    return threading.Event()


@pytest.fixture
def pages(tmp_path, host, faults, stop):
    pool = Pool(Memory.from_buffer(host, [PAGE_BYTES]), PAGE_SIZE, 0, 0)
    store = Store(StoreConfig([tmp_path], store_pipeline="Posix"), faults=faults)
    pages = Pages(store, bytes(16), {KV: pool}, 0, stop.is_set)
    yield pages
    pages.close(0)


def test_pages_come_back_into_the_host_indices_that_are_named(pages, host):
    assert pages.save(KV, KEYS[:2], indices(3, 1)) == [True, True]
    assert pages.load(KV, KEYS[:2], indices(6, 0)) == [True, True]
    assert list(host[::PAGE_BYTES]) == [2, 2, 3, 4, 5, 6, 4, 8]


def test_a_pipeline_with_no_memory_tier_moves_to_another_namespace(pages):
    pages.save(KV, KEYS, indices(0, 1, 2, 3))
    pages.move_to(bytes([1] * 16))
    assert pages.lookup(KV, KEYS, prefix=False) == [False] * 4


def test_a_prefix_ends_at_the_first_gap(pages):
    pages.save(KV, KEYS[::2], indices(0, 1))
    assert pages.lookup(KV, KEYS, prefix=True) == [True, False, False, False]
    assert pages.lookup(KV, KEYS, prefix=False) == [True, False, True, False]


def test_a_late_lookup_keeps_its_prefix_and_has_reached_the_last_state(tmp_path, host, faults):
    keys = [hashlib.sha256(bytes([i])).hexdigest() for i in range(100)]
    config = StoreConfig([tmp_path], lookup_timeout_ms=300, posix_lookup_concurrency=1)
    pool = Pool(Memory.from_buffer(host, [PAGE_BYTES]), PAGE_SIZE, 0, 0)
    with Store(config, faults=faults) as store:
        pages = Pages(store, bytes(16), {KV: pool}, 0, lambda: False)
        pages.save(KV, keys, indices(*[0] * len(keys)))
        store.clear_cache()
        faults.inject("stat", delay_ms=10)
        assert 0 < max(hits.ends(pages.lookup_extra_pool(KV, keys, None), None)) < len(keys)
        assert max(hits.ends(pages.lookup_extra_pool(KV, keys, 2), 2)) == len(keys)


@pytest.mark.parametrize("bad", [[1, 2, 3, 4], [0, 1, 2, 7], [0, 1, 2], indices(0, 1)])
def test_host_indices_that_are_not_a_whole_page_are_refused(pages, bad):
    with pytest.raises(ValueError, match="whole pages"):
        pages.load(KV, KEYS[:1], bad)


def test_a_damaged_page_ends_the_hit_and_is_counted(pages, tmp_path):
    pages.save(KV, KEYS, indices(0, 1, 2, 3))
    flip_a_byte(next(path for path in block_files(tmp_path) if path.name.startswith(KEYS[1])))
    assert pages.load(KV, KEYS, indices(4, 5, 6, 7))[:2] == [True, False]
    counts = pages.take_snapshot()["counts"]
    assert (counts[catalogue.HIT_TOKENS], counts[catalogue.RECOMPUTED_BLOCKS]) == (PAGE_SIZE, 3)


@pytest.mark.parametrize("operation", ["open", "read"])
def test_a_flush_does_not_wait_for_storage_that_hangs(pages, host, faults, stop, operation):
    pages.save(KV, KEYS, indices(0, 1, 2, 3))
    before = bytes(host)
    faults.inject(operation, hang=True)
    stop.set()
    assert pages.load(KV, KEYS, indices(4, 5, 6, 7)) == [False] * 4
    faults.heal()
    pages.close(math.inf)
    assert host == before, "SGLang may have given the pages to another request"


def test_a_later_batch_of_a_prompt_leaves_its_start_the_newest(pages, tmp_path):
    with Store(StoreConfig([tmp_path], store_pipeline="Posix")) as other:
        Pages(other, pages.namespace, pages.pools, 0, lambda: False).save(
            KV, KEYS[:2], indices(0, 1)
        )
    for path in block_files(tmp_path):
        os.utime(path, (1, 1))
    pages.save(KV, KEYS[2:], indices(2, 3), prefix_keys=KEYS[:2])

    def newest_first():
        return sorted(block_files(tmp_path), key=lambda path: -path.stat().st_mtime_ns)

    until(lambda: [path.name[:64] for path in newest_first()] == KEYS)  # no task waits for a touch


@given(st.lists(st.booleans(), max_size=12), st.none() | st.integers(1, 4))
@hypothesis_settings(derandomize=True)
def test_a_hit_ends_only_where_all_that_it_needs_is_stored(stored, needed):
    lengths = range(1, len(stored) + 1)
    expected = {n for n in lengths if all(stored[:n][-needed:] if needed else stored[:n])}
    assert hits.ends(stored, needed) == expected
