"""Finds and tampers with a store's files, as a faulty disk or an operator would."""

import struct
from collections import defaultdict

from ucm_adapt.keys import Chain
from ucm_adapt.store import Memory, Partition, Store, StoreConfig

HEADER_BYTES = 4096


def block_files(root):
    """Returns the path of every stored block, without temporary files."""
    return sorted(root.glob("ucm-adapt-v1/*/???/[!.]*"))


def by_cache_group(files):
    """Divides block files into a list for each cache group, and puts the shortest list first."""
    groups = defaultdict(list)
    for path in files:
        groups[path.suffixes[0]].append(path)
    return sorted(groups.values(), key=len)


def files_of(root, tokens, block_tokens, shard=0):
    """Returns the paths of a prompt's full blocks, in order, in a store with one namespace."""
    (namespace,) = root.glob("ucm-adapt-v1/*/")
    chain = Chain(bytes.fromhex(namespace.name), block_tokens)
    chain.extend(tokens, len(tokens) // block_tokens)
    return [namespace / h.hex()[:3] / f"{h.hex()}.0.{shard}" for h in chain.hashes]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[HEADER_BYTES + 10] ^= 1
    path.write_bytes(data)


def zero_the_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def forge_zeroed_kv(path):
    """Replaces a block with a valid file of zeros, which passes every checksum."""
    header = path.read_bytes()[:HEADER_BYTES]
    (parts,) = struct.unpack_from("<I", header, 20)
    sizes = [struct.unpack_from("<Q", header, 96 + 32 * part)[0] for part in range(parts)]
    name, group, shard = path.name.split(".")
    partition = Partition(bytes.fromhex(path.parents[1].name), int(group), int(shard))
    path.unlink()
    with Store(StoreConfig([path.parents[3]])) as store:
        memory = Memory.from_buffer(bytearray(sum(sizes)), sizes)
        store.dump(partition, [bytes.fromhex(name)], memory, [0])
