"""Chunks in a real cluster. store/tests has the stage's conformance tests."""

import random

from tests.mooncake.store.blocks import hash_of
from ucm_adapt.store import Chunk, ChunkPartition, Memory, Outcome

PARTITION = ChunkPartition(bytes(range(16)), group=1, shard=2, owner=b"an owner")
WHOLE = Chunk(hash_of(0), 16, 16)


def transfer(method, chunk, buffer, parts):
    memory = Memory.from_buffer(buffer, parts, chunk_blocks=16)
    task = method(PARTITION, [chunk], memory, range(chunk.blocks))
    assert task.wait()
    return task


def test_a_chunk_of_80_mib_is_one_value_under_the_specified_key(cluster, open_store):
    cluster.start()
    parts = [1 << 16] * 80
    data = bytearray(random.Random(0).randbytes(sum(parts) + 1) * 16)[:-16]
    assert transfer(open_store().dump, WHOLE, data, parts).prefix() == 16
    target = bytearray(len(data))
    assert transfer(open_store().load, WHOLE, target, parts).prefix() == 16
    assert target == data
    key = f"ucm-adapt-v2/{PARTITION.namespace.hex()}/{WHOLE.hash.hex()}.1.2.{b'an owner'.hex()}"
    size, _ = cluster.client(f"print(store.get_size({key!r}))").communicate()
    assert int(size.split()[-1]) == 4096 + len(data)


def test_a_fuller_chunk_replaces_a_shorter_one_and_serves_any_run(cluster, open_store):
    cluster.start()
    parts, block = [100, 50_000], 50_100
    data = bytearray(random.Random(0).randbytes(16 * block))
    writer, reader = open_store(), open_store()
    assert transfer(writer.dump, Chunk(WHOLE.hash, 26, 6), data[10 * block :], parts).prefix() == 6
    assert transfer(reader.load, WHOLE, bytearray(data), parts).count(Outcome.MISSING) == 16

    assert transfer(writer.dump, WHOLE, data, parts).prefix() == 16
    assert transfer(writer.dump, Chunk(WHOLE.hash, 26, 6), data[10 * block :], parts).prefix() == 6
    target = bytearray(3 * block)
    assert transfer(reader.load, Chunk(WHOLE.hash, 17, 3), target, parts).prefix() == 3
    assert target == data[block : 4 * block]
    stats = writer.stats()["mooncake"]
    assert (stats.dumped_blocks, stats.errors, reader.stats()["mooncake"].errors) == (6 + 16, 0, 0)
