"""The table of every key that a configuration may have, and how each key is treated.

A key is either honoured or unsupported. The honoured keys are derived from the fields of
`Settings`, `StoreConfig` and `HealthConfig`, so a new setting needs no line here. The unsupported
keys are upstream's, and are listed below. If ignoring such a key costs only speed or reporting, it
is accepted with a warning. Otherwise it is refused.
"""

from __future__ import annotations

import dataclasses
import typing
from dataclasses import dataclass

from ucm_adapt.config.settings import Settings
from ucm_adapt.config.values import (
    Parser,
    anything,
    boolean,
    gibibytes,
    integer,
    number,
    one_of,
    parser_for,
    text,
)
from ucm_adapt.setting_fields import setting_specs
from ucm_adapt.store.options import MOONCAKE_KEYS, HealthConfig, StoreConfig

FILE = "UCM_CONFIG_FILE"
CONNECTORS = "ucm_connectors"


@dataclass(frozen=True)
class Honoured:
    """The rule for a key that has an effect."""

    parse: Parser
    may_be_empty: bool = False  # If so, an empty value means the default.


@dataclass(frozen=True)
class Unsupported:
    """The rule for a key of upstream's that has no effect here."""

    parse: Parser
    reason: str  # Completes the message "KEY has no effect: ..." or "KEY is not supported: ...".
    # The value that asks for what happens anyway, and so is accepted in silence.
    harmless_value: object = None
    refused: bool = False  # Whether any other value stops the start, or only gives a warning.


# The rules for one mapping of the configuration, by key. A nested mapping has a nested section.
Section = dict[str, "Honoured | Unsupported | Section"]


def honoured_section(config_class: type) -> Section:
    """The rules for the settings that a dataclass declares."""
    types = typing.get_type_hints(config_class)
    section: Section = {}
    for key, spec in setting_specs(config_class).items():
        if dataclasses.is_dataclass(types[key]):
            section[key] = honoured_section(types[key])
        else:
            section[key] = Honoured(parser_for(key, types[key], spec), spec.may_be_empty)
    return section


def _warned(reason: str, **parsers: Parser) -> Section:
    """The rules for several keys that are ignored with a warning, all for one reason."""
    return {key: Unsupported(parse, reason) for key, parse in parsers.items()}


def _refused(reason: str, parse: Parser = anything, harmless_value: object = None) -> Unsupported:
    return Unsupported(parse, reason, harmless_value, refused=True)


def _keys(parse: Parser, keys: str) -> dict[str, Parser]:
    """The same parser for each of the keys, which are separated by whitespace."""
    return dict.fromkeys(keys.split(), parse)


_INTERNAL = "it tunes upstream's internals"
_NO_METRICS = "the metrics are a fixed set"
_NOT_PROVIDED = "upstream's special-purpose connectors are not provided"

_STORE_SETTINGS = honoured_section(StoreConfig)

# The keys of `store_health`.
HEALTH: Section = honoured_section(HealthConfig)

# The keys of `ucm_connector_config` that belong to the Mooncake stage.
MOONCAKE: Section = {
    **{key: _STORE_SETTINGS[key] for key in MOONCAKE_KEYS},
    "global_segment_size": _refused("global_segment_size_gb gives the size"),
    "with_soft_pin": Unsupported(
        boolean, "Mooncake evicts the least recently used", harmless_value=False
    ),
    **_warned(
        "io_buffer_mb and max_queued_blocks size the buffers and queues",
        **_keys(gibibytes(0, 1e15), "share_buffer_capacity_gb local_buffer_size_gb"),
        local_buffer_size=gibibytes(0, 1e15),
        **_keys(integer(), "host_buf_pool_size dump_queue_depth load_queue_depth"),
    ),
}

# The keys of `ucm_connector_config`.
STORE: Section = {
    **_STORE_SETTINGS,
    **MOONCAKE,
    "posix_gc_enable": _refused("posix_capacity_gb: 0 turns eviction off", boolean, True),
    "posix_io_engine": Unsupported(one_of("psync", "aio"), _INTERNAL, harmless_value="psync"),
    **_warned(
        _INTERNAL,
        **_keys(integer(), "posix_open_concurrency posix_commit_concurrency data_dir_shard_bytes"),
        **_keys(integer(), "stream_number buffer_number waiting_queue_depth running_queue_depth"),
        **_keys(boolean, "use_scatter_gather shard_data_dir use_gdr use_dpc"),
        cache_load_exclusive_buffer_number=integer(),
        **_keys(boolean, "share_buffer_enable cache_load_backend_only"),
        **_keys(boolean, "cache_io_aggregation cache_sdma_direct"),
    ),
    **_warned(
        "eviction keeps the store near posix_capacity_gb, and needs no tuning",
        **_keys(number(0, 1), "posix_gc_trigger_threshold_ratio posix_gc_recycle_percent"),
        **_keys(number(0, 1), "posix_gc_shard_sample_ratio posix_gc_candidate_extra_percent"),
        **_keys(integer(), "posix_gc_check_interval_sec posix_gc_concurrency"),
        **_keys(integer(), "posix_gc_task_timeout_ms posix_gc_max_recycle_count_per_shard"),
        **_keys(integer(), "posix_gc_heartbeat_interval_sec posix_gc_stale_threshold_sec"),
        **_keys(boolean, "posix_gc_precise_mode posix_gc_cross_instance_lock"),
    ),
    **_warned(
        "the connector works this out for itself",
        **_keys(anything, "unique_id device_id tensor_size_list shard_size"),
        **_keys(anything, "tensor_layout local_rank_size cpu_affinity_cores"),
        **_keys(anything, "gpu_kv_buffer_addrs gpu_kv_buffer_sizes"),
    ),
    "block_size": Unsupported(
        anything, "vLLM's --block-size or SGLang's --page-size sizes the blocks"
    ),
    **_warned(
        "compression is lossless, and takes the element type from the engine",
        compress_ratio=integer(),
        data_type=integer(),
    ),
    **dict.fromkeys(
        _keys(
            anything,
            """yuanrong_host yuanrong_port
            yuanrong_resource_log_path yuanrong_resource_metrics_enable
            yuanrong_resource_metrics_interval_sec drampool_resource_log_path
            drampool_resource_metrics_enable drampool_resource_metrics_interval_sec""",
        ),
        _refused("it belongs to a YuanRong or Dram store, which is not provided"),
    ),
}

# The keys of the one entry of `ucm_connectors`.
CONNECTOR: Section = {
    "ucm_connector_name": Honoured(one_of("UcmNfsStore", "UcmPipelineStore")),
    "ucm_connector_config": STORE,
    "ucm_connector_module_path": _refused("stores cannot be loaded from other modules"),
}

# The keys at the top level.
TOP: Section = {
    **honoured_section(Settings),
    "ucm_sparse_config": Honoured(anything),  # `ucm_adapt.config.sparse` parses the value.
    "use_request_async_load": Unsupported(
        boolean, "whole-block loads are asynchronous", harmless_value=True
    ),
    "enable_event_sync": Unsupported(
        boolean, "saves always follow the compute", harmless_value=True
    ),
    "use_consistency_manager": Unsupported(
        boolean, "ranks always agree on a hit", harmless_value=True
    ),
    "load_only_first_rank": Unsupported(
        boolean, "each rank loads its own shard", harmless_value=False
    ),
    **_warned(_NO_METRICS, metrics_config_path=text, metrics_config=anything),
    "load_tokens_threshold": Unsupported(integer(), "every hit is loaded", harmless_value=0),
    "wa_dump_block_wise": Unsupported(
        boolean, "every block of a window is saved", harmless_value=True
    ),
    "use_lite": _refused(_NOT_PROVIDED, boolean, False),
    "hit_ratio": _refused(_NOT_PROVIDED),
    "use_inference_duration_monitor": _refused(_NOT_PROVIDED, boolean, False),
    "inference_duration_monitor_fake_hit_ratio": _refused(_NOT_PROVIDED, number(0, 1), 0),
    "ucm_ec_connector": _refused("encoder outputs are not cached"),
}

# For each setting that needs a stage, that stage as messages name it: "Posix or Mooncake".
STAGE_OF = {
    key: " or ".join(spec.stages) for key, spec in setting_specs(StoreConfig).items() if spec.stages
}


def applies(key: str, pipeline: str) -> bool:
    """Whether the key has an effect in the pipeline. A key that needs no stage always has."""
    return key not in STAGE_OF or any(stage in pipeline for stage in STAGE_OF[key].split(" or "))
