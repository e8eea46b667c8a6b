"""Finds and tampers with a store's files, as a faulty disk or an operator would."""

import struct
from collections import defaultdict

from ucm_adapt.chain import TokenChain
from ucm_adapt.store import Chunk, ChunkPartition, Memory, Outcome, Partition, Store, StoreConfig


def block_files(root):
    """Returns the path of every stored chunk or block, without temporary files."""
    return sorted(root.glob("ucm-adapt-v[12]/*/???/[!.]*"))


def group_of(path):
    return int(path.name.split(".")[1])


def shard_of(path):
    return int(path.name.split(".")[2])


def is_chunk(path):
    return path.parents[2].name == "ucm-adapt-v2"


def extent_of(path):
    """Returns the position of the first block in a chunk's file, and its number of blocks."""
    with path.open("rb") as file:
        return struct.unpack_from("<QI", file.read(100), 88)


def count_blocks(files):
    return sum(extent_of(path)[1] if is_chunk(path) else 1 for path in files)


def stored_blocks(root):
    """Counts the engine's blocks in all the files. One that a tail repeats counts twice."""
    return count_blocks(block_files(root))


def by_cache_group(files):
    """Divides files into a list for each cache group, the one with the fewest blocks first."""
    groups = defaultdict(list)
    for path in files:
        groups[group_of(path)].append(path)
    return sorted(groups.values(), key=count_blocks)


def chunk_file(root, tokens, group=0, shard=0):
    """Returns the path of the chunk that ends with `tokens`, in a store with one namespace."""
    (namespace,) = (path.parent for path in root.glob("ucm-adapt-v2/*/manifest.json"))
    chain = TokenChain(tokens)
    name = chain.at(len(tokens)).hex()
    return namespace / name[:3] / f"{name}.{group}.{shard}.{chain.owner.hex()}"


def files_of(root, tokens, chunk_tokens, shard=0):
    """Returns the paths of a prompt's whole chunks, in order."""
    ends = range(chunk_tokens, len(tokens) + 1, chunk_tokens)
    return [chunk_file(root, tokens[:end], shard=shard) for end in ends]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    (header_size,) = struct.unpack_from("<I", data, 12)
    data[header_size + 10] ^= 1
    path.write_bytes(data)


def zero_the_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def forge_zeroed_kv(path, parts=None):
    """Replaces a file with one that passes every checksum, but has zeros in `parts`, or in all."""
    forge_zeroed_bytes(path, lambda part, offset, size: not parts or part in parts)


def forge_zeroed_bytes(path, is_zeroed):
    """The same for single bytes of each page: `is_zeroed(part, offset, size)` chooses them."""
    data = path.read_bytes()
    (count,) = struct.unpack_from("<I", data, 20)
    name, group, shard, *owner = path.name.split(".")
    where = bytes.fromhex(path.parents[1].name), int(group), int(shard)
    if owner:
        first, blocks, block_tokens = struct.unpack_from("<QII", data, 88)
        partition = ChunkPartition(*where, bytes.fromhex(*owner))
        stored, entries = Chunk(bytes.fromhex(name), first, blocks), range(160, len(data), 48)
    else:
        blocks, block_tokens = 1, 0
        partition, stored, entries = (
            Partition(*where),
            bytes.fromhex(name),
            range(80, len(data), 32),
        )
    sizes = [struct.unpack_from("<Q", data, at + 16)[0] // blocks for at in entries[:count]]
    buffer, slots = bytearray(sum(sizes) * blocks), list(range(blocks))
    memory = Memory.from_buffer(buffer, sizes, chunk_blocks=blocks, block_tokens=block_tokens)
    zeroed = [is_zeroed(part, at, size) for part, size in enumerate(sizes) for at in range(size)]
    with Store(StoreConfig([path.parents[3]], store_pipeline="Posix")) as store:
        if not all(zeroed):
            task = store.load(partition, [stored], memory, slots)
            assert task.wait() and set(task.outcomes()) == {Outcome.OK}
            pairs = zip(buffer, blocks * zeroed, strict=True)
            buffer[:] = bytes(0 if is_zero else byte for byte, is_zero in pairs)
        path.unlink()
        store.dump(partition, [stored], memory, slots).wait()
