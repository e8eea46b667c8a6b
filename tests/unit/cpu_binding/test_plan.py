"""Which cores each rank gets, on hosts that the tests describe in a directory tree."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.cpu_binding.hosts import two_sockets, uuid, write_host
from ucm_adapt.cpu_binding import CannotBind, Claim, Topology, cpu_list, gpus, make_plan, topology


@pytest.fixture
def read(tmp_path, monkeypatch):
    """A function that reads the described host, as a process with the `allowed` CPUs sees it."""
    monkeypatch.setattr(topology, "ROOT", tmp_path)
    return lambda allowed="0-127": Topology.read(cpu_list.parse(allowed))


def planned(host, gpu, *numa_bind):
    """Returns the engine's CPUs, the store's CPUs and the node, for the rank on that GPU."""
    plan = make_plan(host, gpus.claims(host.gpus, *numa_bind), gpu)
    return cpu_list.show(plan.engine), cpu_list.show(plan.store), plan.node


def test_eight_gpus_get_whole_cores_of_their_own_sockets(read, tmp_path):
    two_sockets(tmp_path)
    assert [planned(read(), gpu) for gpu in (0, 3, 4, 7)] == [
        ("0-3,64-67", "4-7,68-71", 0),
        ("24-27,88-91", "28-31,92-95", 0),
        ("32-35,96-99", "36-39,100-103", 1),
        ("56-59,120-123", "60-63,124-127", 1),
    ]


def test_a_container_shares_its_sparse_cpuset_among_its_own_gpus(read, tmp_path):
    two_sockets(tmp_path, granted=[1, 2, 6])
    host = read("2,5,9-11,40,47,66,74,111")
    assert [gpu.uuid for gpu in host.gpus] == [uuid(1), uuid(2), uuid(6)]
    assert [planned(host, gpu) for gpu in range(3)] == [
        ("2,66", "5", 0),
        ("9-10,74", "11", 0),
        ("40", "47,111", 1),
    ]


def test_gpus_on_node_minus_one_share_the_whole_host_and_place_no_memory(read, tmp_path):
    write_host(tmp_path, [f"{n}-{n + 1}" for n in range(0, 16, 2)], ["0-15"], [-1, -1])
    assert [planned(read("0-15"), gpu) for gpu in (0, 1)] == [
        ("0-3", "4-7", None),
        ("8-11", "12-15", None),
    ]


def test_each_cpu_is_a_core_if_the_kernel_describes_no_topology(read):
    plan = make_plan(read("0-2"), [Claim()], 0)
    assert (plan.engine, plan.store) == ({0, 1}, {2})


@pytest.mark.parametrize(
    ("allowed", "message"),
    [
        ("0-3,64-67", r"would get 1 \(usable CPUs on node 0: 0-3,64-67; shares: 4\)"),
        ("32-63", r"would get 0 \(usable CPUs on node 0: none"),
    ],
)
def test_too_few_cores_give_no_plan(read, tmp_path, allowed, message):
    two_sockets(tmp_path)
    with pytest.raises(CannotBind, match=message):
        planned(read(allowed), 0)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, [0, 1, 2, 3, 4, 5, 6, 7]),
        ("", []),
        ("6, 1", [6, 1]),
        (f"{uuid(5)},{uuid(2)[:8]}", [5, 2]),
        ("3,-1,4", [3]),
        ("3,8,4", [3]),
        ("GPU-", []),
        ("MIG-" + uuid(0)[4:], []),
    ],
)
def test_ordinals_follow_cuda_visible_devices(read, tmp_path, selection, expected):
    two_sockets(tmp_path)
    assert gpus.visible(read().gpus, selection) == expected


def test_a_rank_that_numactl_confined_to_its_node_has_the_same_plan(read, tmp_path):
    two_sockets(tmp_path)
    assert planned(read("32-63,96-127"), 5) == planned(read(), 5)


def test_the_engines_choice_of_nodes_overrides_the_firmwares(read, tmp_path):
    two_sockets(tmp_path, gpu_nodes=[-1, -1])
    assert planned(read("32-63,96-127"), 0, [1, 0], [0, 1]) == ("32-47,96-111", "48-63,112-127", 1)


def test_the_engines_cpu_lists_are_shared_only_where_they_overlap(read, tmp_path):
    two_sockets(tmp_path)
    own = [3, 2, 1], [0, 0, 0], ["0-3", "8-15", "8-15"]
    assert planned(read("0-3"), 3, *own) == ("0-1", "2-3", 0)
    assert planned(read("8-15"), 2, *own) == ("12-13", "14-15", 0)
    assert planned(read("8-15"), 1, *own) == ("8-9", "10-11", 0)


@given(
    allowed=st.frozensets(st.integers(0, 63), min_size=16),
    nodes=st.lists(st.sampled_from([None, 0, 1]), min_size=1, max_size=5),
)
def test_no_core_is_ever_given_twice(allowed, nodes):
    cores = tuple(filter(None, (allowed & {n, n + 32} for n in range(32))))
    sockets = {0: cpu_list.parse("0-15,32-47"), 1: cpu_list.parse("16-31,48-63")}
    taken = []
    for rank, node in enumerate(nodes):
        try:
            plan = make_plan(Topology(cores, sockets, ()), list(map(Claim, nodes)), rank)
        except CannotBind:
            continue
        for cpus in (plan.engine, plan.store):
            assert cpus and cpus <= allowed & sockets.get(node, allowed)
            taken += {cpu % 32 for cpu in cpus}
    assert len(taken) == len(set(taken))
