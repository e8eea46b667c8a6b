"""Several processes save, load and are killed on one directory, and are checked against a model.

In the model, a block's bytes follow from its number. A load returns those bytes or touches nothing,
and a block whose dump was acknowledged stays loadable unless its file is tampered with.
"""

import collections
import contextlib
import functools
import hashlib
import multiprocessing
import os
import random
import signal
import time

import pytest

from tests.block_files import block_files, flip_a_byte, truncate, zero_the_file
from ucm_adapt.store import Faults, Memory, Outcome, Partition, Store, StoreConfig

PARTS = [3000, 1, 40_000, 4096]
SIZE = sum(PARTS)
BLOCKS = 4000
BATCH = 6
PARTITION = Partition(bytes(16))
# The indices of each client's counters.
WRONG_BYTES, LOST, DAMAGED, HITS = range(4)


def hash_of(block):
    return hashlib.sha256(b"%d" % block).digest()


@functools.cache
def content(block):
    """Random bytes below 16, so that the Compress stage can shrink them."""
    return random.Random(block).randbytes(SIZE).translate(bytes(range(16)) * 16)


def load(store, blocks, acknowledged, counters, timeout=None):
    was_acknowledged = [acknowledged[block] for block in blocks]
    target = bytearray(len(blocks) * SIZE)
    memory = Memory.from_buffer(target, PARTS)
    task = store.load(
        PARTITION, list(map(hash_of, blocks)), memory, range(len(blocks)), timeout=timeout
    )
    task.wait()
    for slot, (block, outcome) in enumerate(zip(blocks, task.outcomes(), strict=True)):
        # A copy that was running at the deadline finishes, though the block counts as expired.
        allowed = {Outcome.OK: [content(block)], Outcome.EXPIRED: [content(block), bytes(SIZE)]}
        loaded = target[slot * SIZE :][:SIZE]
        counters[WRONG_BYTES] += loaded not in allowed.get(outcome, [bytes(SIZE)])
        counters[LOST] += was_acknowledged[slot] and outcome not in allowed
        counters[DAMAGED] += outcome is Outcome.DAMAGED
        counters[HITS] += outcome is Outcome.OK


def client(root, seed, newest, acknowledged, counters):
    rng, faults = random.Random(seed), Faults()
    faults.inject("rename", delay_ms=2)  # Kills then often fall between a write and its rename.
    pipeline = ("Posix", "Cache|Posix", "Compress|Posix")[seed % 3]
    options = {"store_pipeline": pipeline, "cache_buffer_capacity_gb": 0.0002}
    store = Store(StoreConfig([root], io_direct=seed % 2 == 0, **options), faults=faults)
    while True:
        # All the clients work just behind the newest block, so that they collide on new blocks.
        blocks = [max(0, newest.value - rng.randrange(30)) for _ in range(BATCH)]
        if rng.random() < 0.5:
            load(store, blocks, acknowledged, counters, rng.choice([None, None, 0.0005]))
            continue
        newest.value = min(newest.value + 1, BLOCKS - 1)
        memory = Memory.from_buffer(bytearray(b"".join(map(content, blocks))), PARTS)
        task = store.dump(PARTITION, list(map(hash_of, blocks)), memory, range(BATCH))
        task.wait()
        for block, outcome in zip(blocks, task.outcomes(), strict=True):
            acknowledged[block] |= outcome is Outcome.OK


@pytest.mark.parametrize("tampering", [False, True])
def test_no_load_returns_wrong_bytes_while_clients_are_killed(tmp_path, tampering):
    rng, spawn = random.Random(tampering), multiprocessing.get_context("spawn")
    # The shared values have no locks, since a killed client would never release one.
    newest, acknowledged = spawn.RawValue("i", 0), spawn.RawArray("b", BLOCKS)
    all_counters, clients = [], collections.deque()

    def add_client():
        all_counters.append(spawn.RawArray("q", 4))
        arguments = (tmp_path, len(all_counters), newest, acknowledged, all_counters[-1])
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
            load(store, [block], acknowledged, all_counters[-1])
    total = [sum(column) for column in zip(*all_counters, strict=True)]
    assert total[WRONG_BYTES] == 0
    assert all_counters[-1][HITS] == len(block_files(tmp_path)) > 0
    if tampering:
        assert total[DAMAGED] > 0
    else:
        assert total[LOST] == total[DAMAGED] == 0
