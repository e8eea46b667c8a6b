"""Conformance tests: what the store must do on every device, real or stand-in, by every path."""

import random

import pytest

from tests.block_files import block_files, flip_a_byte
from ucm_adapt.store import (
    Chunk,
    ChunkPartition,
    Fragment,
    Memory,
    Outcome,
    Partition,
    Store,
    StoreConfig,
)

PARTITION = Partition(bytes(16))
SLOTS = 6
HASHES = [bytes([block]) * 32 for block in range(SLOTS)]
# Each layout lists a block's parts, and each part lists its fragments' sizes.
LAYOUTS = {
    "ragged": [[4096, 1, 77], [320, 9000, 16]],
    "many": [[48] * 1500],
    "large": [[1 << 18]] * 5,
}


class Slots:
    """A KV cache on the device. Each fragment is an array over the slots, as a layer's tensor is.

    A gap of 16 bytes follows every slot, so that a copy which overruns is noticed.
    """

    def __init__(self, new_buffer, device, layout):
        self.offsets, self.size = [], 0
        for part in layout:
            self.offsets.append([])
            for size in part:
                self.offsets[-1].append(Fragment(self.size, size, size + 16))
                self.size += SLOTS * (size + 16)
        self.buffer = new_buffer(self.size)
        parts = [
            [f._replace(address=self.buffer.address + f.address) for f in part]
            for part in self.offsets
        ]
        self.memory = Memory(parts, SLOTS, self.buffer, device, chunk_blocks=SLOTS)

    def image(self, blocks, parts=slice(None)):
        """The expected bytes if slot i holds block `blocks[i]`. None means an empty slot."""
        image = bytearray(self.size)
        for slot, block in enumerate(blocks):
            for part in self.offsets[parts] if block is not None else ():
                for at, size, stride in part:
                    start = at + slot * stride
                    image[start : start + size] = random.Random(block + 8 * at).randbytes(size)
        return bytes(image)


def stored(store, new_buffer, device, layout):
    """Dump blocks whose compute is still queued. Returns empty slots of the same layout."""
    source, target = Slots(new_buffer, device, layout), Slots(new_buffer, device, layout)
    store.prepare(source.memory)
    source.buffer.compute(source.image(range(SLOTS)))
    task = store.dump(PARTITION, HASHES, source.memory, range(SLOTS), stream=source.buffer.stream)
    assert task.wait() and task.prefix() == SLOTS, task.error()
    return target


def load(store, target, slots, **options):
    hashes = HASHES[: len(slots)]
    task = store.load(
        PARTITION, hashes, target.memory, slots, stream=target.buffer.stream, **options
    )
    assert task.wait()
    return task.outcomes()


class Conformance:
    """A subclass supplies the fixtures `device` and `new_buffer`.

    `new_buffer(size)` makes zeroed memory on the device. A buffer has `address`, `stream`, `read()`
    and `compute(bytes)`, which queues a write on the stream as a model's kernel would.
    """

    @pytest.fixture(params=["Posix", "Cache|Posix"])
    def store(self, request, tmp_path):
        sizes = {"io_buffer_mb": 8, "cache_buffer_capacity_gb": 0.01}
        with Store(StoreConfig([tmp_path], store_pipeline=request.param, **sizes)) as store:
            yield store

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_blocks_round_trip_once_their_compute_has_finished(
        self, store, new_buffer, device, layout
    ):
        target = stored(store, new_buffer, device, LAYOUTS[layout])
        assert load(store, target, [5, 0, 3]) == [Outcome.OK] * 3
        assert target.buffer.read() == target.image([1, None, None, 2, None, 0])

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_a_run_of_a_chunks_blocks_round_trips(self, store, new_buffer, device, layout):
        source, target = (Slots(new_buffer, device, LAYOUTS[layout]) for _ in range(2))
        where, whole = ChunkPartition(bytes(16)), Chunk(HASHES[0], 12, SLOTS)
        store.prepare(source.memory)
        source.buffer.compute(source.image(range(SLOTS)))
        task = store.dump(where, [whole], source.memory, range(SLOTS), stream=source.buffer.stream)
        assert task.wait() and task.prefix() == SLOTS, task.error()
        run = whole._replace(first=14, blocks=3)
        task = store.load(where, [run], target.memory, [4, 5, 0], stream=target.buffer.stream)
        assert task.wait() and task.outcomes() == [Outcome.OK] * 3
        assert target.buffer.read() == target.image([4, None, None, None, 2, 3])

    def test_a_load_lands_after_the_slots_last_owner_has_written(self, store, new_buffer, device):
        target = stored(store, new_buffer, device, LAYOUTS["ragged"])
        target.buffer.compute(target.image([4, 4]))
        assert load(store, target, [0]) == [Outcome.OK]
        assert target.buffer.read() == target.image([0, 4])

    def test_a_load_fills_only_the_named_parts(self, store, new_buffer, device):
        target = stored(store, new_buffer, device, LAYOUTS["ragged"])
        assert load(store, target, [0], parts=range(1, 2)) == [Outcome.OK]
        assert target.buffer.read() == target.image([0], slice(1, 2))

    def test_a_damaged_block_never_reaches_the_gpu(self, store, new_buffer, device, tmp_path):
        target = stored(store, new_buffer, device, LAYOUTS["ragged"])
        if store.config.has_memory_tier:
            store.clear_cache()
        flip_a_byte(block_files(tmp_path)[1])
        assert load(store, target, [0, 1, 2]) == [Outcome.OK, Outcome.DAMAGED, Outcome.OK]
        assert target.buffer.read() == target.image([0, None, 2])

    def test_a_gpus_blocks_load_into_host_memory(self, store, new_buffer, device):
        layout = [[5000], [300]]
        slots = stored(store, new_buffer, device, layout)
        host = bytearray(5300)
        store.load(PARTITION, HASHES[:1], Memory.from_buffer(host, [5000, 300]), [0]).wait()
        image = slots.image([0])
        assert host == b"".join(image[at : at + size] for ((at, size, _),) in slots.offsets)

    def test_blocks_load_after_a_restart_while_others_are_saved(self, store, new_buffer, device):
        target = stored(store, new_buffer, device, LAYOUTS["many"])
        source = Slots(new_buffer, device, LAYOUTS["many"])
        with Store(store.config) as restarted:
            restarted.prepare(source.memory)
            source.buffer.compute(source.image([5] * SLOTS))
            others = [bytes([block, 255]) * 16 for block in range(60)]
            slots, stream = [*range(SLOTS)] * 10, source.buffer.stream
            saving = restarted.dump(PARTITION, others, source.memory, slots, stream=stream)
            assert load(restarted, target, range(SLOTS)) == [Outcome.OK] * SLOTS
            assert saving.wait() and saving.prefix() == 60
        assert target.buffer.read() == target.image(range(SLOTS))
