"""Blocks whose bytes follow from their numbers, and a store's calls on them."""

import hashlib
import random

from ucm_adapt.store import Memory, Outcome, Partition

PARTS = [100, 50_000, 4096]
SIZE = sum(PARTS)
PARTITION = Partition(bytes(range(16)), group=1, shard=2)


def name(block):
    return hashlib.sha256(b"%d" % block).digest()


def key(block):
    """As docs/format.md gives it."""
    return f"ucm-adapt-v1/{PARTITION.namespace.hex()}/{name(block).hex()}.1.2"


def content(block):
    return random.Random(block).randbytes(SIZE)


def lookup(store, blocks):
    task = store.lookup(PARTITION, list(map(name, blocks)), timeout=30)
    task.wait()
    return task.outcomes()


def dump(store, blocks):
    memory = Memory.from_buffer(bytearray(b"".join(map(content, blocks))), PARTS)
    task = store.dump(PARTITION, list(map(name, blocks)), memory, range(len(blocks)))
    task.wait()
    return task


def start_load(store, blocks, **options):
    target = bytearray(len(blocks) * SIZE)
    memory = Memory.from_buffer(target, PARTS)
    hashes = list(map(name, blocks))
    return store.load(PARTITION, hashes, memory, range(len(blocks)), **options), target


def load(store, blocks, **options):
    """Checks that each slot has its block if that loaded, and is untouched otherwise."""
    task, target = start_load(store, blocks, **options)
    task.wait()
    loaded = zip(blocks, task.outcomes(), strict=True)
    assert target == b"".join(content(b) if o is Outcome.OK else bytes(SIZE) for b, o in loaded)
    return task


def passes(writer, reader, block):
    """Whether a block that one store saves now is a hit for the other."""
    return dump(writer, [block]).prefix() == 1 and load(reader, [block]).prefix() == 1
