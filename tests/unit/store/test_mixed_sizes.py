"""Blocks of several sizes in one memory tier, as a hybrid model's cache groups have."""

import hashlib
import random

import pytest

from ucm_adapt.store import Memory, Outcome, Partition, Store, StoreConfig, Use

KIB = 1 << 10

pytestmark = pytest.mark.parametrize("policy", ["lru", "learned"])


class Tier:
    """A memory tier whose blocks are identified by a size and a number, which give their bytes."""

    def __init__(self, policy, capacity, sizes):
        settings = {"cache_policy": policy, "cache_buffer_capacity_gb": capacity / 2**30}
        self.store = Store(StoreConfig((), store_pipeline="Cache", **settings))
        self._slots = {size: bytearray(size) for size in sizes}
        self._memories = {
            size: Memory.from_buffer(slot, [size // 3, size - size // 3])
            for size, slot in self._slots.items()
        }
        for memory in self._memories.values():
            self.store.prepare(memory)
        self.store.cache_changes()

    def save(self, size, number):
        self._slots[size][:] = random.Random(number).randbytes(size)
        assert self._transfer(self.store.dump, size, number) is Outcome.OK

    def holds(self, size, number):
        if self._transfer(self.store.load, size, number) is Outcome.MISSING:
            return False
        assert self._slots[size] == random.Random(number).randbytes(size)
        return True

    def evicted(self):
        """The number of blocks that have left since the last call."""
        return sum(not entered for _, _, entered in self.store.cache_changes())

    def _transfer(self, transfer, size, number):
        hashes = [hashlib.sha256(b"%d" % number).digest()]
        task = transfer(
            Partition(bytes(16), size), hashes, self._memories[size], [0], use=Use.now()
        )
        task.wait()
        return task.outcomes()[0]


def test_a_large_block_evicts_only_its_own_size_of_small_ones(policy):
    small, large, count = 64 * KIB, 4096 * KIB, 512
    tier = Tier(policy, count * small, [small, large])
    for number in range(count):
        tier.save(small, number)
    by_use = random.Random(0).sample(range(count), count)
    assert all(tier.holds(small, number) for number in by_use)

    tier.save(large, count)
    assert tier.evicted() == large // small
    assert tier.holds(large, count) and tier.holds(small, by_use[-1])


@pytest.mark.parametrize("kibs", [(12, 16), (4, 20, 84), (68, 100), (7, 65, 150)])
def test_any_mix_keeps_the_tier_full_and_every_block_whole(policy, kibs):
    sizes, rng = [kib * KIB for kib in kibs], random.Random(0)
    capacity = 24 * max(sizes)
    tier, saved, has_filled = Tier(policy, capacity, sizes), [], False
    for number in range(300):
        saved.append((rng.choice(sizes), number))
        tier.save(*saved[-1])
        tier.holds(*rng.choice(saved[-50:]))
        if has_filled := has_filled or tier.evicted():
            assert tier.store.stats()["cache"].used_bytes > 0.88 * capacity
    assert has_filled
    assert sum(size for size, number in saved if tier.holds(size, number)) > 0.85 * capacity
