"""What a lookup serves when storage is too slow to answer all of it."""

import errno

import pytest

from ucm_adapt.keys import Chain
from ucm_adapt.store import Faults, Memory, Partition, Store, StoreConfig
from ucm_adapt.vllm.planner.groups import Group, GroupKind, Groups
from ucm_adapt.vllm.planner.search.prefix_lookup import PrefixLookup
from ucm_adapt.vllm.planner.search.tiers import Tiers

NAMESPACE, BLOCK, BLOCKS = bytes(16), 16, 128
SHARDS = ((0, 0), (1, 1))
MEMORY = Memory.from_buffer(bytearray(8), [8])
TOKENS = list(range(BLOCKS * BLOCK + 1))
# A thread gets through 25 blocks at most, and two threads through less than half of them all.
STAT_MS, TIMEOUT_MS, THREADS = 10, 500, 2


def full(index):
    return Group(index, BLOCK, GroupKind.FULL_ATTENTION, SHARDS)


def window(index, blocks):
    return Group(
        index, BLOCK, GroupKind.SLIDING_WINDOW, SHARDS, lambda tokens: tokens - blocks * BLOCK
    )


def state(index):
    return Group(index, BLOCK, GroupKind.RECURRENT, SHARDS, lambda tokens: tokens - 1)


class SlowStorage:
    def __init__(self, directory):
        self._directory, self.faults = directory, Faults()
        self.chain = Chain(NAMESPACE, BLOCK, None)
        self.chain.extend(TOKENS, BLOCKS)
        self.store = self._open(
            self.faults, lookup_timeout_ms=TIMEOUT_MS, posix_lookup_concurrency=THREADS
        )

    def save(self, group, blocks=range(BLOCKS)):
        hashes = [self.chain.hashes[block] for block in blocks]
        with self._open(None) as store:
            for _, shard in group.shards:
                store.dump(
                    Partition(NAMESPACE, group.index, shard), hashes, MEMORY, [0] * len(hashes)
                )

    def look_up(self, *groups, in_memory=(), **fault):
        self.faults.inject("stat", **fault or {"delay_ms": STAT_MS})
        tiers = Tiers(self.store, Groups(groups))
        for rank, _ in SHARDS:
            tiers.memory_index.update(
                rank, [(g.index, self.chain.hashes[b], True) for g, b in in_memory]
            )
        lookup = PrefixLookup(tiers, self.chain, len(TOKENS))
        assert lookup.poll(timeout=60) and lookup.error
        return lookup

    def _open(self, faults, **settings):
        config = StoreConfig([self._directory], io_direct=False, store_pipeline="Posix", **settings)
        return Store(config, faults=faults)


@pytest.fixture
def storage(store):
    storage = SlowStorage(store)
    yield storage
    storage.faults.heal()
    storage.store.close(0)


@pytest.mark.parametrize(
    "groups",
    [[full(0)], [window(0, 2), full(1)], [full(0), state(1)], [full(0), window(1, 2), state(2)]],
    ids=["plain", "window", "state", "both"],
)
def test_a_late_lookup_serves_all_that_it_found(storage, groups):
    for group in groups:
        storage.save(group)
    lookup = storage.look_up(*groups)
    assert 0 < lookup.hit == lookup.full_attention_hit < BLOCKS * BLOCK


def test_a_late_lookup_goes_back_to_the_last_state_within_what_it_found(storage):
    storage.save(full(0))
    storage.save(state(1), [1, BLOCKS - 1])
    assert storage.look_up(full(0), state(1), delay_ms=STAT_MS).hit == 2 * BLOCK


def test_a_late_lookup_for_a_state_has_tried_the_nearest_first(storage):
    storage.save(state(0), [0, BLOCKS - 20])
    assert storage.look_up(state(0), delay_ms=2 * STAT_MS).hit == (BLOCKS - 19) * BLOCK


def test_a_window_that_is_too_wide_to_look_through_serves_its_start(storage):
    storage.save(wide := window(0, BLOCKS))
    assert 0 < storage.look_up(wide).hit < BLOCKS * BLOCK


def test_more_groups_than_threads_all_get_their_turn(storage):
    groups = [full(index) for index in range(THREADS + 1)]
    for group in groups:
        storage.save(group)
    assert storage.look_up(*groups, delay_ms=STAT_MS // 2).hit > 0


@pytest.mark.parametrize("fault", [{"hang": True}, {"error": errno.EIO}])
def test_what_is_in_memory_is_served_without_asking_silent_storage_again(storage, fault):
    groups = full(0), window(1, 2)
    in_memory = [(groups[0], block) for block in range(40)] + [(groups[1], 8), (groups[1], 9)]
    assert storage.look_up(*groups, in_memory=in_memory, **fault).hit == 10 * BLOCK
    assert storage.faults.calls("stat") == 1
