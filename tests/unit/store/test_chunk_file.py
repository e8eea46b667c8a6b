"""The chunk file, as docs/format.md alone describes it, and what it costs in file operations."""

import hashlib
import random
import struct

import pytest

from tests.unit.store.test_store import crc32c
from tests.waiting import until
from ucm_adapt.store import (
    Chunk,
    ChunkPartition,
    Faults,
    HealthConfig,
    Memory,
    Outcome,
    Store,
    StoreConfig,
    _native,
)

PARTS = [100, 5000]
PARTITION = ChunkPartition(bytes(range(16)), group=1, shard=2, owner=b"an owner")
CHUNK = Chunk(bytes(range(32)), first=7, blocks=2)
LAYOUT = '{"note": "é"}'
DATA = random.Random(0).randbytes(2 * sum(PARTS))


def specified_file(*, version=2, cipher=0, codec=0, layout=LAYOUT, records=b""):
    """If this has to change, stored chunks need a migration."""
    parts = [DATA[:100] + DATA[5100:5200], DATA[100:5100] + DATA[5200:]]
    text = layout.encode()
    size = -(-(160 + 2 * 48 + len(text) + len(records)) // 4096) * 4096
    header = struct.pack("<IHHIII16s32s", size, version, 1, 2, 1, 2, PARTITION[0], CHUNK.hash)
    header += struct.pack("<8sQIIIII44x", b"an owner", 7, 2, 16, len(text), len(records), cipher)
    for offset, part in zip((size, size + 200), parts, strict=True):
        header += struct.pack("<QQQII16x", offset, len(part), len(part), codec, crc32c(part))
    header = (header + text + records).ljust(size - 12, b"\0")
    body = b"".join(parts).ljust(3 * 4096, b"\0")
    return b"UCMCHUNK" + struct.pack("<I", crc32c(header)) + header + body


@pytest.fixture
def path(tmp_path):
    name = f"{CHUNK.hash.hex()}.1.2.{b'an owner'.hex()}"
    path = tmp_path / "ucm-adapt-v2" / PARTITION.namespace.hex() / name[:3] / name
    path.parent.mkdir(parents=True)
    return path


@pytest.fixture
def store(tmp_path):
    with Store(StoreConfig([tmp_path], store_pipeline="Posix")) as store:
        yield store


def transfer(method, buffer):
    memory = Memory.from_buffer(buffer, PARTS, chunk_blocks=7, block_tokens=16, layout=LAYOUT)
    task = method(PARTITION, [CHUNK], memory, [0, 1])
    assert task.wait(60)
    return task


def check(file, owner=PARTITION.owner):
    return Outcome(_native.check_block(file, PARTITION.namespace, CHUNK.hash, 1, 2, owner)[0])


def test_a_file_is_what_the_specification_says(store, path):
    transfer(store.dump, bytearray(DATA))
    assert path.read_bytes() == specified_file()


@pytest.mark.parametrize(
    "fields",
    [{}, {"layout": ""}, {"layout": " " * 9000}, {"records": struct.pack("<II5000x", 9, 5000)}],
    ids=["ours", "opaque", "long layout", "optional record"],
)
def test_another_writers_file_loads_whatever_the_size_of_its_header(store, path, fields):
    path.write_bytes(specified_file(**fields))
    target = bytearray(len(DATA))
    assert transfer(store.load, target).prefix() == 2
    assert target == DATA
    assert check(path.read_bytes()) is Outcome.OK


@pytest.mark.parametrize(
    "fields",
    [{"version": 3}, {"cipher": 1}, {"codec": 9}, {"records": struct.pack("<II", 2**31, 0)}],
    ids=["version", "cipher", "codec", "required record"],
)
def test_a_newer_releases_file_is_a_miss_and_is_kept(store, path, fields):
    newer = specified_file(**fields)
    path.write_bytes(newer)
    task = transfer(store.load, bytearray(len(DATA)))
    assert task.count(Outcome.MISSING) == 2 and "a newer ucm-adapt wrote it" in task.error()
    transfer(store.dump, bytearray(DATA))
    assert path.read_bytes() == newer
    assert check(newer) is Outcome.MISSING


def test_the_check_notices_damage_and_another_owner():
    assert check(specified_file()[:-1] + b"x") is Outcome.DAMAGED
    assert check(specified_file(), b"somebody") is Outcome.DAMAGED
    assert check(specified_file(), None) is Outcome.DAMAGED


def test_32k_tokens_at_tp_8_take_at_most_20_000_file_operations(tmp_path):
    """The chunks are smaller than a 70B model's, but in these buffers also have two slices."""
    page, layers, blocks = 128, 80, 16
    kv = bytearray(layers * blocks * page)
    memory = Memory.from_buffer(kv, [page] * layers, chunk_blocks=blocks)
    # Each chunk has a hash of its own. That takes more directories than 8 shards of one hash do.
    chunks = [Chunk(hashlib.sha256(b"%d" % i).digest(), i * blocks, blocks) for i in range(1024)]
    slots = [*range(blocks)] * len(chunks)
    no_probes = HealthConfig(enabled=False)
    config = StoreConfig([tmp_path], store_pipeline="Posix", io_buffer_mb=1, store_health=no_probes)
    faults = Faults()
    with Store(config, faults=faults) as writer:
        task = writer.dump(PARTITION, chunks, memory, slots, timeout=300)
        assert task.wait() and task.prefix() == len(slots)
    with Store(config, faults=faults) as reader:
        task = reader.lookup(PARTITION, chunks, timeout=300)
        assert task.wait() and task.prefix() == len(chunks)
        task = reader.load(PARTITION, chunks, memory, slots, timeout=300)
        assert task.wait() and task.prefix() == len(slots)
        until(lambda: faults.calls("stat") >= 3 * len(chunks))  # The last are for the load's uses.
    operations = "open read write close stat touch chmod rename unlink mkdir list space revalidate"
    assert faults.calls("read") == 2 * len(chunks)
    assert sum(map(faults.calls, operations.split())) <= 20_000
