"""Several processes save, load and are killed on one directory, and are checked against a model.

In the model, a block's bytes follow from its number. A load returns those bytes or touches nothing,
and a block whose dump was acknowledged stays loadable unless its file is tampered with.
In format 2, each of the model's blocks is a chunk, which is written and read in several slices.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import multiprocessing
import os
import random
import signal
import time
from typing import NamedTuple

import pytest

from tests.block_files import flip_a_byte, truncate, zero_the_file
from ucm_adapt.store import (
    Chunk,
    ChunkPartition,
    Faults,
    Memory,
    Outcome,
    Partition,
    Store,
    StoreConfig,
)

BLOCKS = 4000
BATCH = 6
# The indices of each client's counters.
WRONG_BYTES, LOST, DAMAGED, HITS = range(4)


def hash_of(block):
    return hashlib.sha256(b"%d" % block).digest()


class Format(NamedTuple):
    """How the model's blocks are stored: each in `slots` slots with these parts."""

    partition: Partition | ChunkPartition
    parts: tuple[int, ...]
    slots: int

    @property
    def size(self):
        return self.slots * sum(self.parts)

    def transfer(self, method, blocks, buffer, **options):
        """Load or dump, and return the outcome of each of the model's blocks."""
        names = list(map(hash_of, blocks))
        if isinstance(self.partition, ChunkPartition):
            names = [Chunk(name, 0, self.slots) for name in names]
        memory = Memory.from_buffer(buffer, self.parts, chunk_blocks=self.slots)
        task = method(self.partition, names, memory, range(memory.slots), **options)
        task.wait()
        return task.outcomes()[:: self.slots]

    def allows(self, outcome, loaded, expected):
        """Whether a load with this outcome may leave these bytes in zeroed slots."""
        if outcome is Outcome.OK:
            return loaded == expected
        if isinstance(self.partition, Partition):
            # A copy that was running at the deadline finishes, though the block counts as expired.
            return loaded == bytes(self.size) or (outcome is Outcome.EXPIRED and loaded == expected)
        ends = itertools.accumulate(self.parts * self.slots, initial=0)
        return all(
            loaded[a:b] in (expected[a:b], bytes(b - a)) for a, b in itertools.pairwise(ends)
        )


FORMATS = {
    "blocks": Format(Partition(bytes(16)), (3000, 1, 40_000, 4096), slots=1),
    "chunks": Format(ChunkPartition(bytes(16)), (30_000, 1, 40_000, 4096), slots=3),
}


@functools.lru_cache(64)
def content(block, size):
    """Random bytes below 16, so that the Compress stage can shrink them."""
    return random.Random(block).randbytes(size).translate(bytes(range(16)) * 16)


def load(store, stored_as, blocks, acknowledged, counters, timeout=None):
    was_acknowledged = [acknowledged[block] for block in blocks]
    size = stored_as.size
    target = bytearray(len(blocks) * size)
    outcomes = stored_as.transfer(store.load, blocks, target, timeout=timeout)
    for i, (block, outcome) in enumerate(zip(blocks, outcomes, strict=True)):
        loaded = target[i * size : (i + 1) * size]
        counters[WRONG_BYTES] += not stored_as.allows(outcome, loaded, content(block, size))
        counters[LOST] += was_acknowledged[i] and outcome not in (Outcome.OK, Outcome.EXPIRED)
        counters[DAMAGED] += outcome is Outcome.DAMAGED
        counters[HITS] += outcome is Outcome.OK


def client(root, stored_as, seed, newest, acknowledged, counters):
    rng, faults = random.Random(seed), Faults()
    faults.inject("rename", delay_ms=2)  # Kills then often fall between a write and its rename.
    pipeline = ("Posix", "Cache|Posix", "Compress|Posix")[seed % 3]
    options = {"store_pipeline": pipeline, "cache_buffer_capacity_gb": 0.0002, "io_buffer_mb": 1}
    store = Store(StoreConfig([root], io_direct=seed % 2 == 0, **options), faults=faults)
    while True:
        # All the clients work just behind the newest block, so that they collide on new blocks.
        blocks = [max(0, newest.value - rng.randrange(30)) for _ in range(BATCH)]
        if rng.random() < 0.5:
            load(store, stored_as, blocks, acknowledged, counters, rng.choice([None, None, 0.0005]))
            continue
        newest.value = min(newest.value + 1, BLOCKS - 1)
        source = bytearray(b"".join(content(block, stored_as.size) for block in blocks))
        outcomes = stored_as.transfer(store.dump, blocks, source)
        for block, outcome in zip(blocks, outcomes, strict=True):
            acknowledged[block] |= outcome is Outcome.OK


@pytest.mark.parametrize("stored_as", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("tampering", [False, True])
def test_no_load_returns_wrong_bytes_while_clients_are_killed(tmp_path, tampering, stored_as):
    rng, spawn = random.Random(tampering), multiprocessing.get_context("spawn")
    # The shared values have no locks, since a killed client would never release one.
    newest, acknowledged = spawn.RawValue("i", 0), spawn.RawArray("b", BLOCKS)
    all_counters, clients = [], collections.deque()

    def add_client():
        all_counters.append(spawn.RawArray("q", 4))
        arguments = (tmp_path, stored_as, len(all_counters), newest, acknowledged, all_counters[-1])
        clients.append(spawn.Process(target=client, args=arguments, daemon=True))
        clients[-1].start()

    def kill_oldest():
        victim = clients.popleft()
        os.kill(victim.pid, signal.SIGKILL)
        victim.join()
        assert victim.exitcode == -signal.SIGKILL

    try:
        for _ in range(12):
            add_client()
            while all_counters[-1][HITS] < 30:
                assert clients[-1].is_alive()
                time.sleep(rng.random() / 100)
                if tampering and newest.value:
                    victim = hash_of(max(0, newest.value - rng.randrange(30))).hex()
                    for path in tmp_path.glob(f"*/*/{victim[:3]}/{victim}.*"):
                        with contextlib.suppress(FileNotFoundError, IndexError):
                            rng.choice([flip_a_byte, truncate, zero_the_file, os.unlink])(path)
            if len(clients) == 4:
                kill_oldest()
    finally:
        while clients:
            kill_oldest()

    all_counters.append([0] * 4)
    with Store(StoreConfig([tmp_path])) as store:
        for block in range(newest.value + 1):
            load(store, stored_as, [block], acknowledged, all_counters[-1])
    total = [sum(column) for column in zip(*all_counters, strict=True)]
    assert total[WRONG_BYTES] == 0
    assert all_counters[-1][HITS] == len(list(tmp_path.glob("*/*/???/[!.]*"))) > 0
    if tampering:
        assert total[DAMAGED] > 0
    else:
        assert total[LOST] == total[DAMAGED] == 0
