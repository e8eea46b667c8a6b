"""Several processes write, read and are killed on one directory, against a simple model.

The model: a block's bytes follow from its number. A load returns those bytes or touches nothing,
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
WRONG_BYTES, LOST, DAMAGED, HITS = range(4)


def name(block):
    return hashlib.sha256(b"%d" % block).digest()


@functools.cache
def content(block):
    return random.Random(block).randbytes(SIZE).translate(bytes(range(16)) * 16)


def load(store, blocks, acknowledged, tally, timeout=None):
    promised = [acknowledged[block] for block in blocks]
    target = bytearray(len(blocks) * SIZE)
    memory = Memory.from_buffer(target, PARTS)
    task = store.load(
        PARTITION, list(map(name, blocks)), memory, range(len(blocks)), timeout=timeout
    )
    task.wait()
    for slot, (block, outcome) in enumerate(zip(blocks, task.outcomes(), strict=True)):
        # A copy that was running at the deadline finishes, though the block counts as expired.
        allowed = {Outcome.OK: [content(block)], Outcome.EXPIRED: [content(block), bytes(SIZE)]}
        tally[WRONG_BYTES] += target[slot * SIZE :][:SIZE] not in allowed.get(
            outcome, [bytes(SIZE)]
        )
        tally[LOST] += promised[slot] and outcome not in allowed
        tally[DAMAGED] += outcome is Outcome.DAMAGED
        tally[HITS] += outcome is Outcome.OK


def client(root, seed, front, acknowledged, tally):
    rng, faults = random.Random(seed), Faults()
    faults.inject("rename", delay_ms=2)  # so that kills often fall between the two phases
    pipeline = ("Posix", "Cache|Posix", "Compress|Posix")[seed % 3]
    options = {"store_pipeline": pipeline, "cache_buffer_capacity_gb": 0.0002}
    store = Store(StoreConfig([root], io_direct=seed % 2 == 0, **options), faults=faults)
    while True:
        # Everyone works near a moving front, so that they collide on blocks that are new.
        blocks = [max(0, front.value - rng.randrange(30)) for _ in range(BATCH)]
        if rng.random() < 0.5:
            load(store, blocks, acknowledged, tally, rng.choice([None, None, 0.0005]))
            continue
        front.value = min(front.value + 1, BLOCKS - 1)
        memory = Memory.from_buffer(bytearray(b"".join(map(content, blocks))), PARTS)
        task = store.dump(PARTITION, list(map(name, blocks)), memory, range(BATCH))
        task.wait()
        for block, outcome in zip(blocks, task.outcomes(), strict=True):
            acknowledged[block] |= outcome is Outcome.OK


@pytest.mark.parametrize("tampering", [False, True])
def test_no_load_returns_wrong_bytes_while_clients_are_killed(tmp_path, tampering):
    rng, spawn = random.Random(tampering), multiprocessing.get_context("spawn")
    # Without locks, which a killed client would take with it.
    front, acknowledged = spawn.RawValue("i", 0), spawn.RawArray("b", BLOCKS)
    tallies, clients = [], collections.deque()

    def add_client():
        tallies.append(spawn.RawArray("q", 4))
        arguments = (tmp_path, len(tallies), front, acknowledged, tallies[-1])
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
            while tallies[-1][HITS] < 30:
                assert clients[-1].is_alive()
                time.sleep(rng.random() / 100)
                if tampering and front.value:
                    victim = name(max(0, front.value - rng.randrange(30))).hex()
                    for path in tmp_path.glob(f"*/*/{victim[:3]}/{victim}.*"):
                        with contextlib.suppress(FileNotFoundError, IndexError):
                            rng.choice([flip_a_byte, truncate, zero_the_file, os.unlink])(path)
            if len(clients) == 4:
                kill_oldest()
    finally:
        while clients:
            kill_oldest()

    tallies.append([0] * 4)
    with Store(StoreConfig([tmp_path])) as store:
        for block in range(front.value + 1):
            load(store, [block], acknowledged, tallies[-1])
    total = [sum(column) for column in zip(*tallies, strict=True)]
    assert total[WRONG_BYTES] == 0
    assert tallies[-1][HITS] == len(block_files(tmp_path)) > 0
    if tampering:
        assert total[DAMAGED] > 0
    else:
        assert total[LOST] == total[DAMAGED] == 0
