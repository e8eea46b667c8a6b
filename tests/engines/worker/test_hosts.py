"""Workers divide the memory of the host or container on which they really run."""

import os

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory, get_world_group
from vllm.distributed.kv_transfer import get_kv_transfer_group

from tests.cpu_engines.in_process import in_process
from tests.engines.support.harness import ucm
from ucm_adapt.store import host_memory
from ucm_adapt.vllm.worker import hosts

LIMIT = 256 << 20
ALONE = int(LIMIT * host_memory.SAFE_SHARE)


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(host_memory, "memory_limit", lambda *root: LIMIT)


@pytest.mark.full
@pytest.mark.usefixtures("small_host")
@pytest.mark.parametrize("are_apart", [False, True])
def test_ranks_divide_memory_only_with_those_beside_them(model, store, monkeypatch, are_apart):
    """The flags claim a single node even if the ranks are apart, as they do under Ray."""
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    if are_apart:
        monkeypatch.setattr(hosts, "memory_identity", lambda: (get_world_group().rank,))
    cleanup_dist_env_and_memory()  # or the workers would inherit this process's groups
    config = KVTransferConfig(**ucm(store, cache_buffer_capacity_gb=1))
    with in_process(model, kv_transfer_config=config, tensor_parallel_size=2) as llm:
        sizes = llm.collective_rpc(lambda worker: get_kv_transfer_group()._store.cache_bytes)
    assert sizes == 2 * [ALONE if are_apart else ALONE // 2]


@pytest.mark.usefixtures("small_host")
def test_a_dense_models_engine_counts_the_engines_before_it(start):
    changes = {"parallel_config.data_parallel_rank_local": 1}
    (rank,) = start(changes=changes, cache_buffer_capacity_gb=1).ranks
    assert rank.connector._store.cache_bytes == ALONE // 2


@pytest.mark.parametrize("is_limited", [False, True])
def test_containers_share_memory_unless_each_has_a_limit(monkeypatch, tmp_path, is_limited):
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(host_memory, "memory_limit", lambda: LIMIT if is_limited else physical)
    (tmp_path / "boot_id").write_text("one kernel")
    monkeypatch.setattr(hosts, "_BOOT_ID", tmp_path / "boot_id")

    def identity_in(container):
        (tmp_path / container).mkdir(exist_ok=True)
        monkeypatch.setattr(hosts, "_CONTROL_GROUPS", tmp_path / container)
        monkeypatch.setattr("socket.gethostname", lambda: container)
        return hosts.memory_identity()

    first = identity_in("a")
    assert identity_in("a") == first
    assert (identity_in("b") != first) is is_limited
    (tmp_path / "boot_id").write_text("another kernel")
    assert identity_in("a") != first
