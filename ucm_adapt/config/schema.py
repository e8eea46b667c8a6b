"""Every key that we know, and which of the three treatments it gets.

A key that asks for something we lack is accepted, with a warning, if only speed or reporting
suffers. Otherwise it is refused.
"""

from __future__ import annotations

from dataclasses import dataclass

from ucm_adapt.config.settings import (
    CACHE_POLICIES,
    CUDA_COPIES,
    MOONCAKE_KEYS,
    MOST_HOURS,
    PIPELINES,
)
from ucm_adapt.config.values import (
    Parser,
    anything,
    boolean,
    directories,
    gibibytes,
    integer,
    matching,
    mebibytes,
    number,
    one_of,
    path,
    text,
)

FILE = "UCM_CONFIG_FILE"
CONNECTORS = "ucm_connectors"


@dataclass(frozen=True)
class Honoured:
    parse: Parser
    may_be_empty: bool = False  # which leaves the default


@dataclass(frozen=True)
class Inert:
    """Changes nothing here. Warned about or refused, unless its value is what we do anyway."""

    parse: Parser
    reason: str
    as_built: object = None
    refused: bool = False


Section = dict[str, "Honoured | Inert | Section"]


def _warned(reason: str, **parsers: Parser) -> Section:
    return {key: Inert(parse, reason) for key, parse in parsers.items()}


def _refused(reason: str, parse: Parser = anything, as_built: object = None) -> Inert:
    return Inert(parse, reason, as_built, refused=True)


def _all(parse: Parser, keys: str) -> dict[str, Parser]:
    return dict.fromkeys(keys.split(), parse)


def _optional(parse: Parser) -> Honoured:
    return Honoured(parse, may_be_empty=True)


_INTERNAL = "it tunes upstream's internals"
_NO_METRICS = "the metrics are a fixed set"
_NOT_PROVIDED = "upstream's special-purpose connectors are not provided"

HEALTH: Section = {
    "enabled": Honoured(boolean),
    "health_check_interval_s": Honoured(number(0.001, 3600)),
    "health_check_timeout_s": Honoured(number(0.001, 3600)),
    "health_window_size": Honoured(integer(1)),
    "failure_threshold": Honoured(integer(1)),
    "passive_enabled": Honoured(boolean),
    "passive_window_s": Honoured(number(0.001, 86400)),
    "passive_failure_threshold": Honoured(integer(1)),
    "initial_cooldown_s": Honoured(number(0, 86400)),
    "max_cooldown_s": Honoured(number(0, 86400)),
    "backoff_factor": Honoured(number(1, 100)),
    "stable_reset_after_s": Honoured(number(0, 86400)),
}

_HOST = r"([\w.-]+|\[[0-9a-fA-F:.]+\])"
_PORT = r":([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_SERVERS = rf"{_HOST}{_PORT}([;,]{_HOST}{_PORT})*"

MOONCAKE: Section = {
    "master_server_address": _optional(
        matching(rf"{_HOST}{_PORT}|(etcd|redis|k8s)://[!-~]+", "HOST:PORT, or an etcd:// address")
    ),
    "local_hostname": _optional(matching(rf"{_HOST}({_PORT})?", "a host's name or address")),
    "metadata_server": _optional(
        matching(rf"P2PHANDSHAKE|\w+://[!-~]+|{_SERVERS}", '"P2PHANDSHAKE" or a URL')
    ),
    "protocol": _optional(one_of("tcp", "rdma")),
    "device_name": _optional(matching(r"[\w.,-]*", 'RDMA devices, joined by ","')),
    "global_segment_size_gb": _optional(gibibytes()),
    "replica_num": _optional(integer(1, 64)),
    "global_segment_size": _refused("global_segment_size_gb gives the size"),
    "with_soft_pin": Inert(boolean, "Mooncake evicts the least recently used", as_built=False),
    **_warned(
        "io_buffer_mb and max_queued_blocks size the buffers and queues",
        **_all(gibibytes(0, 1e15), "share_buffer_capacity_gb local_buffer_size_gb"),
        local_buffer_size=gibibytes(0, 1e15),
        **_all(integer(), "host_buf_pool_size dump_queue_depth load_queue_depth"),
    ),
}

STORE: Section = {
    "storage_backends": Honoured(directories),
    "io_direct": Honoured(boolean),
    "timeout_ms": Honoured(integer(1)),
    "lookup_timeout_ms": Honoured(integer(1)),
    "posix_data_trans_concurrency": Honoured(integer(1, 1024)),
    "posix_lookup_concurrency": Honoured(integer(1, 1024)),
    "max_queued_blocks": Honoured(integer(1)),
    "io_buffer_mb": Honoured(mebibytes(1, 2**20)),
    "cuda_copy": Honoured(one_of(*CUDA_COPIES)),
    "copy_timeout_ms": Honoured(integer(1, 3_600_000)),
    "cache_stream_number": Honoured(integer(1, 64)),
    "store_health": HEALTH,
    **MOONCAKE,
    "store_pipeline": Honoured(one_of(*PIPELINES)),
    "posix_capacity_gb": Honoured(gibibytes()),
    "cache_buffer_capacity_gb": Honoured(gibibytes(0.0001)),
    "cache_policy": Honoured(one_of(*CACHE_POLICIES)),
    "cache_policy_directory": Honoured(path),
    "max_age_hours": Honoured(number(0, MOST_HOURS)),
    "posix_gc_enable": _refused("posix_capacity_gb: 0 turns eviction off", boolean, True),
    "posix_io_engine": Inert(one_of("psync", "aio"), _INTERNAL, as_built="psync"),
    **_warned(
        _INTERNAL,
        **_all(integer(), "posix_open_concurrency posix_commit_concurrency data_dir_shard_bytes"),
        **_all(integer(), "stream_number buffer_number waiting_queue_depth running_queue_depth"),
        **_all(boolean, "use_scatter_gather shard_data_dir use_gdr use_dpc"),
        cache_load_exclusive_buffer_number=integer(),
        **_all(boolean, "share_buffer_enable cache_load_backend_only"),
        **_all(boolean, "cache_io_aggregation cache_sdma_direct"),
    ),
    **_warned(
        "eviction keeps the store near posix_capacity_gb, and needs no tuning or lock",
        **_all(number(0, 1), "posix_gc_trigger_threshold_ratio posix_gc_recycle_percent"),
        **_all(number(0, 1), "posix_gc_shard_sample_ratio posix_gc_candidate_extra_percent"),
        **_all(integer(), "posix_gc_check_interval_sec posix_gc_concurrency"),
        **_all(integer(), "posix_gc_task_timeout_ms posix_gc_max_recycle_count_per_shard"),
        **_all(integer(), "posix_gc_heartbeat_interval_sec posix_gc_stale_threshold_sec"),
        **_all(boolean, "posix_gc_precise_mode posix_gc_cross_instance_lock"),
    ),
    **_warned(
        "the connector works this out for itself",
        **_all(anything, "unique_id device_id tensor_size_list shard_size"),
        **_all(anything, "tensor_layout local_rank_size cpu_affinity_cores"),
        **_all(anything, "gpu_kv_buffer_addrs gpu_kv_buffer_sizes"),
    ),
    "block_size": Inert(anything, "vLLM's --block-size or SGLang's --page-size sizes the blocks"),
    **_warned(
        "compression is lossless, and takes the element type from the engine",
        compress_ratio=integer(),
        data_type=integer(),
    ),
    **dict.fromkeys(
        _all(
            anything,
            """yuanrong_host yuanrong_port
            yuanrong_resource_log_path yuanrong_resource_metrics_enable
            yuanrong_resource_metrics_interval_sec drampool_resource_log_path
            drampool_resource_metrics_enable drampool_resource_metrics_interval_sec""",
        ),
        _refused("it belongs to a YuanRong or Dram store, which is not provided"),
    ),
}

# The honoured keys that mean nothing without a stage.
STAGE_OF = {"cache_buffer_capacity_gb": "Cache"} | dict.fromkeys(
    _all(
        anything,
        """storage_backends io_direct posix_lookup_concurrency posix_data_trans_concurrency
        posix_capacity_gb""",
    ),
    "Posix",
)
STAGE_OF |= dict.fromkeys(MOONCAKE_KEYS, "Mooncake")
STAGE_OF |= dict.fromkeys(("io_buffer_mb", "store_health"), "Posix or Mooncake")
STAGE_OF |= dict.fromkeys(("cache_policy", "cache_policy_directory"), "Cache")
STAGE_OF["max_age_hours"] = "Cache or Posix"


def applies(key: str, pipeline: str) -> bool:
    """Whether the pipeline has the stage that the key is for, if it is for one."""
    return any(stage in pipeline for stage in STAGE_OF.get(key, pipeline).split(" or "))


CONNECTOR: Section = {
    "ucm_connector_name": Honoured(one_of("UcmNfsStore", "UcmPipelineStore")),
    "ucm_connector_config": STORE,
    "ucm_connector_module_path": _refused("stores cannot be loaded from other modules"),
}

TOP: Section = {
    "cache_namespace": Honoured(text),
    "persist_token_threshold": Honoured(integer()),
    "use_layerwise": Honoured(boolean),
    "hybrid_linear_attention_layerwise": Honoured(boolean),
    "use_request_async_load": Inert(boolean, "whole-block loads are asynchronous", as_built=True),
    "enable_event_sync": Inert(boolean, "saves always follow the compute", as_built=True),
    "use_consistency_manager": Inert(boolean, "ranks always agree on a hit", as_built=True),
    "load_only_first_rank": Inert(boolean, "each rank loads its own shard", as_built=False),
    "enable_metrics": _optional(boolean),
    "handoff_timeout_ms": Honoured(integer()),
    **_warned(_NO_METRICS, metrics_config_path=text, metrics_config=anything),
    "load_tokens_threshold": Inert(integer(), "every hit is loaded", as_built=0),
    "wa_dump_block_wise": Inert(boolean, "every block of a window is saved", as_built=True),
    "enable_record_traces": _optional(boolean),
    "trace_directory": Honoured(path),
    "trace_capacity_gb": Honoured(gibibytes(0.000001)),
    "use_lite": _refused(_NOT_PROVIDED, boolean, False),
    "hit_ratio": _refused(_NOT_PROVIDED),
    "use_inference_duration_monitor": _refused(_NOT_PROVIDED, boolean, False),
    "inference_duration_monitor_fake_hit_ratio": _refused(_NOT_PROVIDED, number(0, 1), 0),
    "ucm_sparse_config": Honoured(anything),  # see sparse.py
    "ucm_ec_connector": _refused("encoder outputs are not cached"),
}
