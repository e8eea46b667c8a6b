"""The Python API on chunks. The stages are tested on them in C++, in store/tests."""

import random
import re
from pathlib import Path

import pytest

from ucm_adapt.store import (
    Chunk,
    ChunkPartition,
    Memory,
    Outcome,
    Partition,
    Store,
    StoreConfig,
)

PARTS = [100, 30_000, 5000]
BLOCK = sum(PARTS)
PARTITION = ChunkPartition(bytes(range(16)), group=1, shard=2, owner=b"an owner")
WHOLE, TAIL = Chunk(b"w" * 32, 16, 16), Chunk(b"t" * 32, 32, 3)
DATA = random.Random(0).randbytes(19 * BLOCK)


def memory_of(buffer):
    return Memory.from_buffer(buffer, PARTS, chunk_blocks=16, block_tokens=16)


def outcomes(task):
    assert task.wait(60)
    return task.outcomes()


@pytest.fixture(params=["Posix", "Compress|Posix", "Cache|Posix"])
def config(request, tmp_path):
    # With so small a buffer, a whole chunk takes several reads and writes.
    return StoreConfig(
        [tmp_path], store_pipeline=request.param, io_buffer_mb=1, cache_buffer_capacity_gb=0.01
    )


@pytest.fixture
def store(config):
    """A store that was opened after `WHOLE` and `TAIL` were written."""
    with Store(config) as writer:
        task = writer.dump(PARTITION, [WHOLE, TAIL], memory_of(bytearray(DATA)), range(19))
        assert outcomes(task) == [Outcome.OK] * 19
        assert writer.stats()["posix"].dumped_blocks == 19
    with Store(config) as reader:
        yield reader


def test_the_manuals_example_of_chunks_runs(tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "store.md").read_text()
    example = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    exec(example.replace("/mnt/kv", str(tmp_path)), {})
    assert len(list(tmp_path.glob("ucm-adapt-v2/*/???/*"))) == 2


def test_a_load_has_a_slot_and_an_outcome_for_each_block(store):
    target = bytearray(21 * BLOCK)
    chunks = [WHOLE, Chunk(b"?" * 32, 32, 2), TAIL]
    task = store.load(PARTITION, chunks, memory_of(target), [*range(16), 19, 20, 16, 17, 18])
    assert outcomes(task) == [Outcome.OK] * 16 + [Outcome.MISSING] * 2 + [Outcome.OK] * 3
    assert task.prefix() == 16
    assert target == DATA + bytes(2 * BLOCK)
    stats = store.stats()["posix"]
    assert (stats.loaded_blocks, stats.loaded_bytes) == (19, len(DATA))


def test_a_load_may_ask_for_some_of_the_blocks(store):
    target = bytearray(5 * BLOCK)
    task = store.load(PARTITION, [Chunk(WHOLE.hash, 20, 5)], memory_of(target), range(5))
    assert outcomes(task) == [Outcome.OK] * 5
    assert target == DATA[4 * BLOCK : 9 * BLOCK]


def test_a_lookup_has_an_outcome_for_each_chunk_and_counts_blocks(store):
    chunks = [WHOLE, Chunk(b"?" * 32, 32, 2), TAIL]
    assert outcomes(store.lookup(PARTITION, chunks)) == [Outcome.OK, Outcome.MISSING, Outcome.OK]
    stats = store.stats()["posix"]
    assert (stats.lookup_blocks, stats.lookup_hits) == (21, 19)


def test_another_owner_has_other_chunks(store):
    other = PARTITION._replace(owner=b"somebody")
    assert outcomes(store.lookup(other, [TAIL])) == [Outcome.MISSING]
    task = store.load(other, [TAIL], memory_of(bytearray(DATA)), range(3))
    assert outcomes(task) == [Outcome.MISSING] * 3


def test_a_prefetch_brings_chunks_into_the_memory_tier(tmp_path):
    memory = memory_of(bytearray(DATA))
    with Store(StoreConfig([tmp_path], cache_buffer_capacity_gb=0.01)) as store:
        outcomes(store.dump(PARTITION, [WHOLE, TAIL], memory, range(19)))
        store.clear_cache()
        assert store.cache_changes() == []
        assert outcomes(store.prefetch(PARTITION, [TAIL], memory)) == [Outcome.OK] * 3
        assert store.cache_changes() == [(1, TAIL.hash, True)]


@pytest.mark.parametrize(
    ("partition", "chunks", "slots", "message"),
    [
        (PARTITION, [TAIL], 2, "3 blocks, but 2 slots"),
        (
            PARTITION,
            [Chunk(TAIL.hash, 0, 17)],
            17,
            "17 blocks, but the memory's chunk_blocks is 16",
        ),
        (PARTITION, [Chunk(TAIL.hash, 0, 0)], 0, "`blocks` of 1 or more, not 0 and 0"),
        (PARTITION, [Chunk(TAIL.hash, -1, 1)], 1, "`first` of 0 or more"),
        (PARTITION, [Chunk(b"short", 0, 1)], 1, "a hash has 32 bytes, not 5"),
        (PARTITION, [TAIL.hash], 1, "a ChunkPartition takes chunks"),
        (Partition(bytes(16)), [TAIL], 3, "a Partition takes hashes"),
        (PARTITION._replace(owner=b"me"), [TAIL], 3, "an owner tag has 8 bytes, not 2"),
    ],
)
def test_a_malformed_transfer_is_refused_with_its_cause(partition, chunks, slots, message):
    memory = memory_of(bytearray(DATA))
    with Store(StoreConfig([], store_pipeline="Cache", cache_buffer_capacity_gb=0.01)) as store:
        for transfer in (store.dump, store.load):
            with pytest.raises(ValueError, match=message):
                transfer(partition, chunks, memory, range(slots))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"chunk_blocks": 0}, "chunk_blocks of 1 or more"),
        ({"chunk_blocks": 2**30}, "at most 1 TiB"),
        ({"block_tokens": -1}, "block_tokens of 0 or more"),
        ({"layout": "x" * 2**21}, "at most 1 MiB"),
    ],
)
def test_a_memory_whose_chunks_cannot_be_stored_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        Memory.from_buffer(bytearray(DATA), PARTS, **keywords)
