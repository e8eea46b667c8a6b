"""The Mooncake stage's settings, and the errors when its package is missing."""

import json
import sys

import pytest

from ucm_adapt.cli import main
from ucm_adapt.config import read_mapping
from ucm_adapt.errors import ConfigError
from ucm_adapt.store import Store, StoreConfig, host_memory
from ucm_adapt.store.options import MOONCAKE_KEYS

MINIMAL = {"store_pipeline": "Mooncake", "master_server_address": "127.0.0.1:50051"}
UPSTREAM = """\
ucm_connectors:
  - ucm_connector_name: "UcmPipelineStore"
    ucm_connector_config:
      store_pipeline: "Mooncake|Posix"
      local_hostname: "127.0.0.1:12345"
      master_server_address: "127.0.0.1:50088"
      metadata_server: "P2PHANDSHAKE"
      protocol: "tcp"
      global_segment_size_gb: 30
      replica_num: 2
      share_buffer_capacity_gb: 64
      storage_backends: "{directory}"
"""


def test_upstreams_keys_resolve_to_settings_that_read_back_the_same(tmp_path, capsys, caplog):
    (tmp_path / "ucm.yaml").write_text(UPSTREAM.format(directory=tmp_path))
    assert main(["config", str(tmp_path / "ucm.yaml")]) == 0
    again = read_mapping(json.loads(capsys.readouterr().out))
    assert not again.warnings
    assert again.store == StoreConfig(
        [tmp_path],
        store_pipeline="Mooncake|Posix",
        local_hostname="127.0.0.1",
        master_server_address="127.0.0.1:50088",
        global_segment_size_gb=30,
        replica_num=2,
    )
    assert ":5: local_hostname's port has no effect" in caplog.text
    assert ":11: share_buffer_capacity_gb has no effect" in caplog.text


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("master_server_address", "127.0.0.1"),
        ("master_server_address", "127.0.0.1:65536"),
        ("master_server_address", "http://127.0.0.1:50051"),
        ("local_hostname", "two words"),
        ("metadata_server", "p2p"),
        ("protocol", "ascend"),
        ("replica_num", 0),
        ("global_segment_size_gb", "4 pages"),
    ],
)
def test_a_bad_value_stops_the_start_and_names_its_key(key, value):
    with pytest.raises(ConfigError, match=f"{key} must be"):
        read_mapping(MINIMAL | {key: value})


def test_a_segments_size_may_have_a_unit():
    with_unit, in_gib = (MINIMAL | {"global_segment_size_gb": size} for size in ("4GB", 4))
    assert read_mapping(with_unit) == read_mapping(in_gib) != read_mapping(MINIMAL)


def test_the_stage_and_its_master_each_need_the_other():
    with pytest.raises(ConfigError, match="master_server_address is missing"):
        read_mapping({"store_pipeline": "Mooncake"})
    (warning,) = read_mapping(MINIMAL | {"store_pipeline": "Cache"}).warnings
    assert warning.endswith("the pipeline Cache has no Mooncake stage")


@pytest.mark.parametrize("empty", [None, ""])
def test_an_empty_value_leaves_the_default(empty):
    plain = {"storage_backends": "kv"}
    keys = (*MOONCAKE_KEYS, "enable_metrics", "enable_record_traces")
    assert read_mapping(plain | dict.fromkeys(keys, empty)) == read_mapping(plain)


def test_a_pipeline_is_shared_unless_it_is_memory_alone():
    assert read_mapping(MINIMAL).store.is_shared and StoreConfig(["kv"]).is_shared
    assert not StoreConfig([], store_pipeline="Cache").is_shared


def test_what_is_lent_leaves_room_for_the_cache(monkeypatch, caplog):
    monkeypatch.setattr(host_memory, "memory_limit", lambda root: 100 << 30)
    config = read_mapping(MINIMAL | {"global_segment_size_gb": 30}).store
    assert host_memory.lent_bytes(config, ranks=2, cache=10 << 30) == 30 << 30
    assert host_memory.lent_bytes(config, ranks=4, cache=10 << 30) == 10 << 30
    assert "global_segment_size_gb is lowered from 30 to 10.0" in caplog.text


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        ("libibverbs.so.1 is missing", "install the system's libibverbs"),
        ("libcudart.so.12: cannot open shared object file", "uninstall it, and then install"),
        ("No module named 'mooncake'", r"; install ucm-adapt\[mooncake\]"),
    ],
)
def test_a_package_that_does_not_load_stops_the_start(tmp_path, monkeypatch, cause, remedy):
    (tmp_path / "mooncake.py").write_text(f"raise ImportError({cause!r})")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(ConfigError, match=f"{cause}.*{remedy}"):
        Store(read_mapping(MINIMAL).store)
