"""The store's Python API and file format. The stages are tested in C++, in store/tests."""

import errno
import gc
import os
import random
import re
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.block_files import block_files
from ucm_adapt.errors import ConfigError
from ucm_adapt.store import (
    Faults,
    HealthConfig,
    Memory,
    Outcome,
    Partition,
    State,
    Store,
    StoreConfig,
    mounts,
)

PARTS = [100, 5000]
PARTITION = Partition(bytes(range(16)), group=1, shard=2)
HASHES = [random.Random(block).randbytes(32) for block in range(3)]
DATA = random.Random(0).randbytes(3 * sum(PARTS))


@pytest.fixture
def faults():
    faults = Faults()
    yield faults
    faults.heal()


@pytest.fixture
def store(tmp_path, faults):
    with Store(StoreConfig([tmp_path], store_pipeline="Posix"), faults=faults) as store:
        yield store
        faults.heal()


def dump(store, **options):
    memory = Memory.from_buffer(bytearray(DATA), PARTS)
    return store.dump(PARTITION, HASHES, memory, range(3), **options)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def test_the_manuals_example_runs(tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "store.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    exec(example.replace("/mnt/kv", str(tmp_path)), {})
    assert len(block_files(tmp_path)) == 2


def test_a_file_is_what_the_specification_says(store, tmp_path):
    """This follows docs/format.md alone. If it has to change, stored blocks need a migration."""
    dump(store).wait()
    first, second = DATA[:100], DATA[100:5100]
    header = struct.pack("<IHHIII16s32s", 4096, 1, 1, 2, 1, 2, PARTITION.namespace, HASHES[0])
    header += struct.pack("<QQQII", 4096, 100, 100, 0, crc32c(first))
    header += struct.pack("<QQQII", 4196, 5000, 5000, 0, crc32c(second))
    header = header.ljust(4096 - 12, b"\0")
    expected = b"UCMBLOCK" + struct.pack("<I", crc32c(header)) + header + first + second

    name = HASHES[0].hex()
    path = tmp_path / "ucm-adapt-v1" / PARTITION.namespace.hex() / name[:3] / f"{name}.1.2"
    assert path.read_bytes() == expected.ljust(3 * 4096, b"\0")


def test_a_newer_releases_file_is_a_miss_and_is_kept(store, tmp_path):
    dump(store).wait()
    for path in block_files(tmp_path):
        data = bytearray(path.read_bytes())
        data[16] = 2
        data[8:12] = struct.pack("<I", crc32c(data[12:4096]))
        path.write_bytes(data)
    task = store.load(PARTITION, HASHES, Memory.from_buffer(bytearray(DATA), PARTS), range(3))
    assert task.wait() and task.count(Outcome.FAILED) == 3 and "newer" in task.error()
    assert len(block_files(tmp_path)) == 3


def test_a_block_lives_in_the_root_that_the_specification_picks(tmp_path):
    def weight(root, block):
        mask, x = 2**64 - 1, 0xCBF29CE484222325
        for byte in os.fsencode(root):
            x = (x ^ byte) * 0x100000001B3 & mask
        x ^= int.from_bytes(block[:8], "little")
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & mask
        x = (x ^ x >> 27) * 0x94D049BB133111EB & mask
        return x ^ x >> 31

    roots = [tmp_path / name for name in ("a", "b b", os.fsdecode(b"\xff"), "é")]
    for root in roots:
        root.mkdir()
    with Store(StoreConfig(roots)) as store:
        dump(store)
    for block in HASHES:
        home = max(roots, key=lambda root: weight(root, block))
        assert any(path.name.startswith(block.hex()) for path in block_files(home))


def test_a_load_can_take_a_range_of_parts_into_any_slot(store):
    dump(store).wait()
    target = bytearray(2 * sum(PARTS))
    task = store.load(
        PARTITION, HASHES[:1], Memory.from_buffer(target, PARTS), [1], parts=range(1, 2)
    )
    assert task.wait() and task.outcomes() == [Outcome.OK]
    assert target == bytes(5200) + DATA[100:5100]


def test_tagged_tasks_are_reported_once(store, faults):
    faults.inject("write", hang=True)
    slow, quick = dump(store, tag="dump"), store.lookup(PARTITION, HASHES, tag="lookup")
    store.lookup(PARTITION, HASHES).wait()
    assert quick.wait() and not slow.wait(0.01)
    assert store.finished() == [quick]
    faults.heal()
    assert slow.wait() and store.finished() == [slow] and store.finished() == []


def test_a_dump_is_written_even_if_its_task_and_memory_are_dropped(tmp_path, faults):
    faults.inject("stat", delay_ms=20)
    with Store(StoreConfig([tmp_path]), faults=faults) as store:
        dump(store)
        gc.collect()
    assert len(block_files(tmp_path)) == 3


def test_waiting_lets_other_threads_run(store, faults):
    faults.inject("write", hang=True)
    task = dump(store)
    threading.Timer(0.01, faults.heal).start()
    assert task._native.wait(20) and task.prefix() == 3


def test_errors_reach_the_task_and_health(store, faults):
    faults.inject("write", error=errno.ENOSPC)
    task = dump(store)
    assert task.wait() and task.outcomes() == [Outcome.FAILED] * 3
    assert "No space left" in task.error() and store.health().state is State.FAILING


def test_rejected_direct_io_warns_once(store, faults, caplog):
    faults.inject("direct", error=errno.EINVAL)
    task = dump(store)
    assert task.wait() and task.prefix() == 3
    store.finished()
    store.finished()
    assert ["buffered I/O" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hashes": [b"short"]}, "a hash has 32 bytes, not 5"),
        ({"partition": Partition(b"")}, "a namespace has 16 bytes"),
        ({"slots": [3]}, "slot 3 is outside"),
        ({"slots": []}, "1 hashes, but 0 slots"),
        ({"parts": range(3)}, "outside a block of 2 parts"),
        ({"parts": range(0, 2, 2)}, "consecutive"),
        ({"timeout": -1}, "negative"),
    ],
)
def test_a_malformed_request_names_its_fault(store, change, message):
    memory = Memory.from_buffer(bytearray(DATA), PARTS)
    request = {"partition": PARTITION, "hashes": HASHES[:1], "memory": memory, "slots": [0]}
    with pytest.raises(ValueError, match=message):
        store.load(**request | change)


def test_a_missing_directory_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="does not exist"):
        Store(StoreConfig([tmp_path / "gone"]))


def test_a_mount_that_does_not_answer_gives_a_degraded_start(tmp_path, monkeypatch, caplog):
    answer = threading.Event()
    health = HealthConfig(health_check_timeout_s=0.05)
    config = StoreConfig([tmp_path], store_pipeline="Posix", store_health=health)
    with monkeypatch.context() as patch:
        patch.setattr(mounts.os, "stat", lambda root: answer.wait())
        Store(config).close()
    answer.set()
    assert "is not answering" in caplog.text


def test_a_process_exits_while_its_mount_is_stuck(tmp_path):
    program = """
import sys
from ucm_adapt.store import *
faults = Faults()
faults.inject("*", hang=True)
store = Store(StoreConfig([sys.argv[1]]), faults=faults)
store.dump(Partition(bytes(16)), [bytes(32)], Memory.from_buffer(bytearray(8), [8]), [0]).wait(0.1)
"""
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path], timeout=20, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
