"""Binding the real threads of this process, and of a store in it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.unit.cpu_binding.hosts import on_two_cpus, placements
from ucm_adapt.cpu_binding import Claim, Plan, bind, make_plan, unbind
from ucm_adapt.log import logger
from ucm_adapt.store import Memory, Partition, Store, StoreConfig, placement

PARTITION = Partition(bytes(16))


@pytest.fixture
def cpus(tmp_path):
    with on_two_cpus(tmp_path / "host") as pair:
        yield pair


@pytest.fixture
def store(tmp_path):
    with Store(StoreConfig([str(tmp_path)], io_direct=False, io_buffer_mb=4)) as store:
        yield store


@pytest.fixture(autouse=True)
def our_log(caplog, monkeypatch):
    caplog.set_level("INFO", logger.name)
    monkeypatch.setattr(logger, "propagate", True)


def alone(topology):
    """Plans for a rank that has the host to itself."""
    return make_plan(topology, [Claim()], 0)


def save(store):
    task = store.dump(PARTITION, [bytes(32)], Memory.from_buffer(bytearray(8), [8]), [0])
    assert task.wait() and task.prefix() == 1


def on_node(node, cpus):
    """Returns a planner that puts the store's buffers on `node`."""
    return lambda _: Plan(frozenset(cpus[:1]), frozenset(cpus[1:]), node)


def test_threads_that_run_and_threads_that_start_later_get_their_cores(cpus, store, caplog):
    first, second = cpus
    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as later:
        earlier.submit(lambda: store.lookup(PARTITION, [bytes(32)]).wait()).result()
        assert placements() == ({cpus}, {cpus})
        bind(alone)
        assert placements() == ({(first,)}, {(second,)})
        later.submit(save, store).result()  # The first save starts more store threads.
        assert placements() == ({(first,)}, {(second,)})
    assert f"engine threads on CPUs {first}, store threads on CPUs {second}" in caplog.text


def test_a_second_binding_splits_the_same_cores_and_unbinding_returns_them(cpus, store):
    assert bind(alone) == bind(alone) is not None
    unbind()
    save(store)
    assert placements() == ({cpus}, {cpus})


def test_one_core_of_two_threads_is_left_alone(tmp_path, store, caplog):
    with on_two_cpus(tmp_path / "host", siblings=True) as cpus:
        assert bind(alone) is None
        save(store)
        assert placements() == ({cpus}, {cpus})
    assert "not bound to cores: too few cores" in caplog.text


def test_the_existing_affinity_bounds_the_plan(cpus):
    os.sched_setaffinity(0, cpus[1:])
    assert bind(alone) is None
    assert os.sched_getaffinity(0) == {cpus[1]}


def test_a_thread_that_was_put_outside_the_processs_cpus_stays_there(cpus):
    first, second = cpus
    with ThreadPoolExecutor(1) as special:
        special.submit(os.sched_setaffinity, 0, [second]).result()
        os.sched_setaffinity(0, [first])
        bind(lambda topology: Plan(topology.cpus, topology.cpus, None))
        assert special.submit(os.sched_getaffinity, 0).result() == {second}


def test_buffers_prefer_the_plans_node(cpus, store, caplog):
    def preferring():
        return Path("/proc/self/numa_maps").read_text().count(f" prefer:{node}")

    status = Path("/proc/self/status").read_text()
    node = int(status.split("Mems_allowed_list:")[1].split()[0].split(",")[0].split("-")[0])
    before = preferring()
    bind(on_node(node, cpus))
    save(store)
    # Docker's default seccomp filter refuses `mbind`.
    refused = "mbind: Operation not permitted" in caplog.text
    assert (preferring() > before) is not refused


def test_a_node_that_the_kernel_refuses_is_reported_and_threads_are_still_bound(
    cpus, store, caplog
):
    bind(on_node(1023, cpus))
    save(store)
    assert "store buffers are not placed on node 1023 (mbind: " in caplog.text
    assert placements() == ({cpus[:1]}, {cpus[1:]})


def test_cpus_that_the_kernel_refuses_are_an_error(cpus, store):
    bind(alone)
    save(store)
    with pytest.raises(OSError, match="sched_setaffinity: Invalid argument"):
        placement.place_threads([100_000])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_move_its_parents_store_threads(cpus, store):
    save(store)
    if (child := os.fork()) == 0:
        try:
            placement.place_threads(cpus[:1])
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert placements() == ({cpus}, {cpus})


@pytest.mark.parametrize(
    ("value", "status", "message"),
    [
        ("1", 0, "VLLM_CPU_AFFINITY has no effect: it needs ENABLE_UCM_PATCH=1"),
        ("0-7", 1, "VLLM_CPU_AFFINITY='0-7': expected 1 or 0"),
    ],
)
def test_the_plugin_reports_a_switch_that_cannot_work(value, status, message):
    command = [sys.executable, "-c", "from ucm_adapt import plugin; plugin.vllm()"]
    env = os.environ | {"VLLM_CPU_AFFINITY": value, "ENABLE_UCM_PATCH": "0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == status and message in result.stderr
