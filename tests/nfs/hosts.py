"""A store on an NFS client, and the prompts that the tests keep in it."""

import random

from tests.waiting import until
from ucm_adapt.store import (
    Chunk,
    ChunkPartition,
    Faults,
    Memory,
    Partition,
    Store,
    StoreConfig,
)

NAMESPACE = bytes(range(16))
CHUNK_BLOCKS = 16
# The guest is slow, and no test here is about a deadline.
TIMEOUT_MS = 120_000


class Prompt:
    """The KV of `chunks` whole chunks on one shard. Prompts with the same seed are the same."""

    def __init__(self, chunks, seed=0, *, shard=0, parts=(4096, 4096)):
        generator = random.Random(seed)
        self.blocks, self.parts = chunks * CHUNK_BLOCKS, parts
        self.partition = ChunkPartition(NAMESPACE, shard=shard)
        self.hashes = [generator.randbytes(32) for _ in range(self.blocks)]
        self.objects = [
            Chunk(self.hashes[first + CHUNK_BLOCKS - 1], first, CHUNK_BLOCKS)
            for first in range(0, self.blocks, CHUNK_BLOCKS)
        ]
        self.kv = bytearray(generator.randbytes(self.blocks * sum(parts)))
        self.chunk_blocks = CHUNK_BLOCKS

    def in_format_1(self):
        self.partition = Partition(NAMESPACE, shard=self.partition.shard)
        self.objects, self.chunk_blocks = self.hashes, 1
        return self

    def memory(self, buffer):
        return Memory.from_buffer(buffer, self.parts, chunk_blocks=self.chunk_blocks)

    def files(self, root):
        """The paths of the chunks in the store at `root`."""
        suffix = f".0.{self.partition.shard}.{self.partition.owner.hex()}"
        names = [chunk.hash.hex() + suffix for chunk in self.objects]
        return [root / "ucm-adapt-v2" / NAMESPACE.hex() / name[:3] / name for name in names]


def finished(task):
    task.wait()
    return task


class Host:
    """A store with no memory tier, so that every operation reaches the client's mount.

    Its `faults` only count calls or hold them back. Every error in these tests is NFS's own.
    """

    def __init__(self, client, **settings):
        self.client, self.faults = client, Faults()
        defaults = {"timeout_ms": TIMEOUT_MS, "lookup_timeout_ms": TIMEOUT_MS, "io_buffer_mb": 16}
        config = StoreConfig([str(client.path)], store_pipeline="Posix", **defaults | settings)
        self.store = Store(config, faults=self.faults)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.faults.heal()
        self.store.close(drain=0)

    def start_save(self, prompt, **options):
        memory, slots = prompt.memory(prompt.kv), range(prompt.blocks)
        return self.store.dump(prompt.partition, prompt.objects, memory, slots, **options)

    def start_load(self, prompt, into, **options):
        memory, slots = prompt.memory(into), range(prompt.blocks)
        return self.store.load(prompt.partition, prompt.objects, memory, slots, **options)

    def start_lookup(self, prompt, partitions=None, **options):
        return self.store.lookup_prefix(
            partitions or prompt.partition,
            prompt.hashes,
            chunk_blocks=prompt.chunk_blocks,
            **options,
        )

    def save(self, prompt, **options):
        task = finished(self.start_save(prompt, **options))
        assert task.prefix() == prompt.blocks, (task.counts(), task.error())

    def load(self, prompt, **options):
        """Loads the whole prompt, and compares its bytes."""
        into = bytearray(len(prompt.kv))
        task = finished(self.start_load(prompt, into, **options))
        assert task.prefix() == prompt.blocks, (task.counts(), task.error())
        assert into == prompt.kv

    def find(self, prompt, **options):
        """Returns the number of the prompt's leading blocks that a lookup finds."""
        task = finished(self.start_lookup(prompt, **options))
        assert not task.error()
        return task.prefix()

    def hold(self, operation, start):
        """Calls `start`, and returns its task once that waits in a file operation of this kind."""
        before = self.faults.calls(operation)
        self.faults.inject(operation, hang=True)
        task = start()
        until(lambda: self.faults.calls(operation) > before)
        return task

    def reaches(self, state):
        until(lambda: self.store.health().state is state, seconds=120)

    def errors(self):
        stats = self.store.stats()["posix"]
        return stats.errors + stats.damaged_blocks
