"""The size of the memory tier, on machines that are faked with files."""

import pytest

from ucm_adapt.store import StoreConfig
from ucm_adapt.store.host_memory import cache_bytes, memory_limit

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path):
    def machine(files):
        for name, text in {"proc/meminfo": f"MemTotal: {1024 << 20} kB\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        return tmp_path

    return machine


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, 1024),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 1024),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 64 * GIB}, 64),
        (
            {
                "proc/self/cgroup": "0::/pod/ours",
                "sys/fs/cgroup/pod/memory.max": 32 * GIB,
                "sys/fs/cgroup/pod/ours/memory.max": "max",
            },
            32,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/x\n2:memory:/docker/abc",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 48 * GIB,
            },
            48,
        ),
    ],
)
def test_the_limit_is_the_lowest_that_applies(machine, files, limit):
    assert memory_limit(machine(files)) == limit * GIB


def test_the_default_leaves_room_for_every_rank_and_gpu(machine):
    config = StoreConfig(["/kv"])
    assert cache_bytes(config, 1, machine({})) == 16 * GIB
    container = machine({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 64 * GIB})
    assert cache_bytes(config, 2, container) == 8 * GIB
    assert cache_bytes(config, 2, machine({f"dev/nvidia{n}": "" for n in range(8)})) == 2 * GIB


def test_a_size_that_would_not_fit_is_lowered_with_a_warning(machine, caplog):
    config = StoreConfig(["/kv"], cache_buffer_capacity_gb=256)
    assert cache_bytes(config, 2, machine({})) == 256 * GIB and not caplog.messages
    assert 8 * cache_bytes(config, 8, machine({})) < 1024 * GIB
    assert "lowered from 256 to 102.4" in caplog.text
