"""The addresses of what a store holds: chunks in format 2, and single blocks in format 1."""

from __future__ import annotations

from typing import NamedTuple

# The owner tag of chunks whose writer did not know the request's `cache_salt`.
UNTAGGED = bytes(8)


class Partition(NamedTuple):
    """A namespace (16 bytes), a cache group and a shard. With a hash, it addresses one block.

    Each block of such a partition is stored by itself, in format 1.
    """

    namespace: bytes
    group: int = 0
    shard: int = 0


class ChunkPartition(NamedTuple):
    """A partition whose blocks are stored in chunks, in format 2. `owner` is a tag of 8 bytes."""

    namespace: bytes
    group: int = 0
    shard: int = 0
    owner: bytes = UNTAGGED


class Chunk(NamedTuple):
    """Consecutive blocks of one sequence, which are stored together under `hash`.

    `first` is the position of the first block in the sequence. A dump stores exactly these blocks.
    A load may ask for any run of the blocks that are stored under the hash: if `Chunk(h, 16, 16)`
    was dumped, `Chunk(h, 20, 12)` loads all but its first four blocks.
    """

    hash: bytes
    first: int
    blocks: int
