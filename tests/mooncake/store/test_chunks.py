"""Chunks in a real cluster. store/tests has the stage's conformance tests."""

import random

from tests.mooncake.store.blocks import PARTITION, PARTS, SIZE, content, hash_of, key
from ucm_adapt.store import Chunk, Memory, Outcome, Partition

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
    size, _ = cluster.client(f"print(store.get_size({key(0)!r}))").communicate()
    assert int(size.split()[-1]) == 4096 + len(data)


def test_a_block_of_format_1_is_one_value_under_its_released_key(cluster, open_store):
    cluster.start()
    partition, target = Partition(PARTITION.namespace, group=1, shard=2), bytearray(SIZE)
    for method, buffer in (open_store().dump, bytearray(content(0))), (open_store().load, target):
        task = method(partition, [hash_of(0)], Memory.from_buffer(buffer, PARTS), [0])
        assert task.wait() and task.prefix() == 1
    assert target == content(0)
    released_key = f"ucm-adapt-v1/{partition.namespace.hex()}/{hash_of(0).hex()}.1.2"
    with cluster.client(f"assert store.is_exist({released_key!r}) == 1") as client:
        assert client.wait() == 0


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
