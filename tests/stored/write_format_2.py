"""Wrote the store in format 2: for each salt, a chunk of two blocks and a tail of one."""

from tests.stored import contents
from ucm_adapt.chain import TokenChain
from ucm_adapt.namespace.selection import NamespaceSelector
from ucm_adapt.store import Chunk, ChunkPartition, Memory, Store, StoreConfig
from ucm_adapt.store.layout import Array, Heads, describe
from ucm_adapt.vllm.namespace.equivalence import normalize

CHUNK_BLOCKS = 2
AXES = ("layer", 2), ("token", contents.BLOCK_TOKENS), ("channel", 32)
ARRAY = Array((0, 1), Heads(2, 1, 4), "bfloat16", AXES, (("key", 16), ("value", 16)))


def select(root):
    selector = NamespaceSelector(StoreConfig([root]), log_suffix=None)
    chunk_tokens = CHUNK_BLOCKS * contents.BLOCK_TOKENS
    return selector.choose(contents.FIELDS, normalize, chunk_tokens, first_written_for="a model")


def memory_of(buffer):
    return Memory.from_buffer(
        buffer,
        contents.PARTS,
        chunk_blocks=CHUNK_BLOCKS,
        block_tokens=contents.BLOCK_TOKENS,
        layout=describe([ARRAY], sum(contents.PARTS)),
    )


def address(namespace, salt):
    """Returns the partition and the chunks of the prompt with that salt."""
    chain = TokenChain(contents.TOKENS, salt)
    partition = ChunkPartition(namespace, contents.GROUP, contents.SHARD, chain.owner)
    return partition, [Chunk(chain.at(32), 0, 2), Chunk(chain.at(48), 2, 1)]


def write(root):
    selection = select(root)
    NamespaceSelector(StoreConfig([root]), log_suffix=None).publish(selection)
    for salt, pipeline in contents.PIPELINES.items():
        with Store(StoreConfig([root], store_pipeline=pipeline)) as store:
            store.dump(*address(selection.id, salt), memory_of(contents.kv()), range(3))
    contents.teach_the_policy(
        root,
        ChunkPartition(selection.id),
        lambda hashes: [Chunk(name, position, 1) for position, name in enumerate(hashes)],
    )


if __name__ == "__main__":
    write(contents.ROOT)
