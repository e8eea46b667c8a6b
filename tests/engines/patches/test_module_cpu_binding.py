"""Tests vLLM's worker with and without the `cpu_binding` patch, on this process's real threads."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

from tests.engines.support.harness import BLOCK, patches, ucm
from tests.engines.support.oracle import prompt
from tests.unit.cpu_binding.hosts import on_two_cpus, placements, two_sockets, uuid
from ucm_adapt.cpu_binding import Topology, cpu_list, topology
from ucm_adapt.patches import cpu_binding


@pytest.fixture
def initialize(template, store, monkeypatch):
    """Runs a copy of the worker through the step that opens its store, by calling `opens`."""
    monkeypatch.setenv("VLLM_CPU_AFFINITY", "1")
    threads = torch.get_num_threads()

    def initialize(opens=lambda: None, device="cpu", local_rank=0, **parallel):
        wrapper = object.__new__(type(template.worker))
        vars(wrapper).update(vars(template.worker))
        worker = wrapper.worker = copy.copy(wrapper.worker)
        changes = {f"parallel_config.{name}": value for name, value in parallel.items()}
        worker.vllm_config = template.configure(ucm(store), changes)
        worker.device, worker.local_rank = torch.device(device), local_rank
        worker.initialize_from_config = mock.Mock(side_effect=lambda _: opens())
        wrapper.initialize_from_config([template.worker_kv_config])
        worker.initialize_from_config.assert_called_once()

    yield initialize
    torch.set_num_threads(threads)


@pytest.fixture
def plans(tmp_path, monkeypatch):
    """The CPUs that workers would take on a host with two sockets and eight GPUs."""
    monkeypatch.setattr(topology, "ROOT", two_sockets(tmp_path / "host"))
    host, plans = Topology.read(cpu_list.parse("0-127")), []

    def record(planner):
        plan = planner(host)
        plans.append((cpu_list.show(plan.engine | plan.store), plan.node))

    monkeypatch.setattr(cpu_binding, "bind", record)
    return plans


@pytest.mark.parametrize(("patched", "switch"), [(True, "1"), (False, "1"), (True, "0")])
def test_store_threads_get_cores_of_their_own(
    initialize, start, tmp_path, monkeypatch, patched, switch
):
    monkeypatch.setenv("VLLM_CPU_AFFINITY", switch)
    tokens = prompt(3 * BLOCK + 1)
    with on_two_cpus(tmp_path / "host") as cpus, patches() if patched else contextlib.nullcontext():
        initialize(lambda: start().answer(tokens))
        assert start().answer(tokens).cached_tokens == 3 * BLOCK
        bound = patched and switch == "1"
        assert placements() == (({cpus[:1]}, {cpus[1:]}) if bound else ({cpus}, {cpus}))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"world_size": 2}, "too few cores"),
        ({"data_parallel_size": 2}, "other engines cannot be counted"),
        ({"assigned_physical_gpu_ids": [0]}, "other engines cannot be counted"),
        ({"device": "cuda:0"}, "cuda:0 is none of the 0 GPUs"),
    ],
)
def test_a_worker_without_a_plan_says_why_and_starts(
    initialize, patched, tmp_path, caplog, options, reason
):
    with on_two_cpus(tmp_path / "host") as cpus:
        initialize(**options)
        assert placements()[0] == {cpus}
    assert reason in caplog.text


def test_a_workers_share_follows_its_device(initialize, patched, plans, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{uuid(5)},{uuid(0)}")
    initialize(device="cuda:0")
    initialize(device="cuda:1")
    initialize(local_rank=1, world_size=2)
    assert plans == [("40-47,104-111", 1), ("0-7,64-71", 0), ("32-63,96-127", None)]


def test_a_workers_share_follows_numa_bind(initialize, patched, plans, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    lists = {"numa_bind": True, "numa_bind_nodes": [0, 1], "numa_bind_cpus": ["0-3", "40-43"]}
    initialize(device="cuda:1", **lists)
    initialize(device="cuda:1", assigned_physical_gpu_ids=[3, 2], **lists)
    assert plans == [("40-43", 1), ("0-3", 0)]
