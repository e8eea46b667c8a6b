"""Sharing blocks through a healthy cluster. store/tests has the stage's conformance tests."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.block_files import block_files
from tests.gpu.conformance import LAYOUTS, stored
from tests.gpu.conformance import load as load_to_gpu
from tests.gpu.stand_in import StandInBuffer, driver
from tests.mooncake.cluster import unused_port
from tests.mooncake.store.blocks import (
    PARTITION,
    PARTS,
    SIZE,
    chunk_of,
    dump,
    key,
    load,
    lookup,
    round_trips,
)
from tests.waiting import until
from ucm_adapt.store import Device, Memory, Outcome, StageStats, Store

OK, MISSING = Outcome.OK, Outcome.MISSING
METADATA_PORT = unused_port()


def agents_of(pid):
    """The process ids of a process's agents. Those that lend no memory come first."""
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            command = Path(f"/proc/{child}/cmdline").read_text()
            if "agent.py" in command:
                found.append(('"lent_bytes": 0' not in command, int(child)))
    return [child for _, child in sorted(found)]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("pipeline", ["Mooncake", "Cache|Mooncake|Posix"])
def test_stores_share_blocks_through_mooncake_alone(cluster, open_store, pipeline):
    cluster.start()
    writer, reader = open_store(pipeline), open_store(pipeline)
    blocks = range(300)  # This is more than a batch, and more than the buffers hold.
    assert dump(writer, blocks).outcomes() == dump(writer, blocks).outcomes() == [OK] * 300
    assert lookup(reader, range(1000)) == [OK] * 300 + [MISSING] * 700
    assert load(reader, range(301)).outcomes() == [OK] * 300 + [MISSING]
    assert writer.stats()["mooncake"] == StageStats(dumped_blocks=300, dumped_bytes=300 * SIZE)
    assert reader.stats()["mooncake"] == StageStats(1000, 300, 300, 300 * SIZE)


def test_a_value_is_the_blocks_file(cluster, open_store, tmp_path):
    cluster.start()
    dump(open_store("Mooncake|Posix"), [0])
    (file,) = block_files(tmp_path)
    with cluster.client(f"assert store.get({key(0)!r}) == open({str(file)!r}, 'rb').read()") as c:
        assert c.wait() == 0


def test_a_block_larger_than_the_buffers_moves_after_smaller_ones(cluster, open_store):
    cluster.start()
    store = open_store(io_buffer_mb=1)
    assert round_trips(store, store, 0)
    size = 20 << 20  # This is also more than one of Mooncake's slices.
    data = bytearray(os.urandom(size) + bytes(size))
    memory = Memory.from_buffer(data, [size])
    for move, slot in ((store.dump, 0), (store.load, 1)):
        task = move(PARTITION, [chunk_of(1)], memory, [slot])
        assert task.wait() and task.outcomes() == [OK], task.error()
    assert data[:size] == data[size:]


def test_a_gpus_blocks_round_trip(cluster, open_store):
    driver().StandInReset(13000)
    cluster.start()
    store = open_store()
    target = stored(store, StandInBuffer, Device.cuda(0), LAYOUTS["ragged"])
    assert load_to_gpu(store, target, [5, 0, 3]) == [OK] * 3
    assert driver().StandInViolation() == b""
    assert target.buffer.read() == target.image([1, None, None, 2, None, 0])


@pytest.mark.parametrize(
    "master_flags",
    [
        {
            # With a long TTL, the master learns of the loss only from the agent's clean exit.
            "client_ttl": 600,
            "enable_http_metadata_server": True,
            "http_metadata_server_host": "127.0.0.1",
            "http_metadata_server_port": METADATA_PORT,
        }
    ],
)
def test_a_replica_outlives_its_lender_with_a_metadata_server(cluster, open_store):
    cluster.master.start()
    settings = {"metadata_server": f"http://127.0.0.1:{METADATA_PORT}/metadata", "replica_num": 2}
    settings |= {"global_segment_size_gb": 0.05, "store_health": {"health_check_timeout_s": 30}}
    first, second = open_store(**settings), open_store(**settings)
    assert dump(first, range(20)).prefix() == 20
    first.close()
    until(lambda: load(second, range(20)).prefix() == 20)


def test_lent_memory_comes_and_goes_with_its_store(cluster, open_store, caplog):
    cluster.master.start()
    other = open_store()
    assert "no node lends memory" in dump(other, [0]).error()
    lender = open_store(global_segment_size_gb=0.05)
    until(lambda: round_trips(other, other, 0))
    with Store(lender.config.for_lookups()) as scheduler:
        assert scheduler.lent_bytes == 0
        until(lambda: lookup(scheduler, [0]) == [OK])

    *callers, holder = agents_of(os.getpid())
    for caller in callers:
        os.kill(caller, signal.SIGKILL)
    until(lambda: load(lender, [0]).prefix() == 1)
    os.kill(holder, signal.SIGKILL)
    until(lambda: round_trips(lender, other, 1))
    assert "the process that lends memory to Mooncake died" in caplog.text

    agents = agents_of(os.getpid())
    lender.close()
    other.close()
    until(lambda: all(map(has_ended, agents)), 10)


def test_the_host_process_never_loads_mooncake_and_leaves_no_agent(cluster):
    cluster.master.start()
    code = f"""
from ucm_adapt.store import Memory, Store, StoreConfig
config = StoreConfig([], store_pipeline="Mooncake", master_server_address={cluster.address!r},
                     global_segment_size_gb=0.05)
store = Store(config)
store.prepare(Memory.from_buffer(bytearray({SIZE}), {PARTS}))
print("libetcd_wrapper" in open("/proc/self/maps").read(), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as host:
        assert host.stdout.readline() == b"False\n"
        agents = agents_of(host.pid)
        host.kill()
    assert len(agents) == 2
    until(lambda: all(map(has_ended, agents)), 10)
