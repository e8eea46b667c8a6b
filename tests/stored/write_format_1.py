"""Wrote the store in format 1, under the release that `tests.released.build` builds."""

from tests.stored import contents
from ucm_adapt.keys import Chain, Namespace
from ucm_adapt.store import Memory, Partition, Store, StoreConfig, mounts


def write(root):
    namespace = Namespace.of(contents.FIELDS, first_written_for="a model")
    partition = Partition(namespace.id, contents.GROUP, contents.SHARD)
    mounts.write_manifest(StoreConfig([root]), namespace.id, namespace.manifest)
    memory = Memory.from_buffer(contents.kv(), contents.PARTS)
    for salt, pipeline in contents.PIPELINES.items():
        chain = Chain(namespace.id, contents.BLOCK_TOKENS, salt)
        chain.extend(contents.TOKENS, contents.BLOCKS)
        with Store(StoreConfig([root], store_pipeline=pipeline)) as store:
            store.dump(partition, chain.hashes, memory, range(contents.BLOCKS))
    contents.teach_the_policy(root, partition, list)


if __name__ == "__main__":
    write(contents.ROOT)
