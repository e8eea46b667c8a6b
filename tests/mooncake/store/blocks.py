"""Blocks whose bytes follow from their numbers. Each is saved and loaded as a chunk of its own."""

import hashlib
import random

from ucm_adapt.store import Chunk, ChunkPartition, Memory, Outcome

PARTS = [100, 50_000, 4096]
SIZE = sum(PARTS)
PARTITION = ChunkPartition(bytes(range(16)), group=1, shard=2, owner=b"an owner")


def hash_of(block):
    return hashlib.sha256(b"%d" % block).digest()


def chunk_of(block):
    return Chunk(hash_of(block), block, 1)


def key(block):
    """The block's key in Mooncake, as docs/format.md specifies it."""
    name = f"{hash_of(block).hex()}.1.2.{PARTITION.owner.hex()}"
    return f"ucm-adapt-v2/{PARTITION.namespace.hex()}/{name}"


def content(block):
    return random.Random(block).randbytes(SIZE)


def lookup(store, blocks):
    task = store.lookup(PARTITION, list(map(chunk_of, blocks)), timeout=30)
    task.wait()
    return task.outcomes()


def dump(store, blocks):
    memory = Memory.from_buffer(bytearray(b"".join(map(content, blocks))), PARTS)
    task = store.dump(PARTITION, list(map(chunk_of, blocks)), memory, range(len(blocks)))
    task.wait()
    return task


def start_load(store, blocks, **options):
    target = bytearray(len(blocks) * SIZE)
    memory = Memory.from_buffer(target, PARTS)
    chunks = list(map(chunk_of, blocks))
    return store.load(PARTITION, chunks, memory, range(len(blocks)), **options), target


def load(store, blocks, **options):
    """Load, and check that each slot holds its block if that loaded and is otherwise untouched."""
    task, target = start_load(store, blocks, **options)
    task.wait()
    loaded = zip(blocks, task.outcomes(), strict=True)
    assert target == b"".join(content(b) if o is Outcome.OK else bytes(SIZE) for b, o in loaded)
    return task


def round_trips(writer, reader, block):
    """Whether a block that one store saves now is a hit for the other."""
    return dump(writer, [block]).prefix() == 1 and load(reader, [block]).prefix() == 1
