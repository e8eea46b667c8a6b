"""The resolved settings, with their defaults. A field is named after its key."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ucm_adapt.sizes import GIB as GIB
from ucm_adapt.sparse.config import SparseConfig

MOST_HOURS = 1_000_000  # whose nanoseconds fit the native clock
PIPELINES = (
    *("Cache|Posix", "Posix", "Cache", "Cache|Compress|Posix", "Compress|Posix"),
    *("Mooncake", "Mooncake|Posix", "Cache|Mooncake", "Cache|Mooncake|Posix"),
)
MOONCAKE_KEYS = (
    *("master_server_address", "local_hostname", "metadata_server", "protocol", "device_name"),
    *("global_segment_size_gb", "replica_num"),
)
CACHE_POLICIES = ("learned", "lru")
DRIVER_COPIES = ("auto", "plain", "batch", "kernel")  # in the order of ucm::CudaCopy
CUDA_COPIES = (*DRIVER_COPIES, "torch")


@dataclass(frozen=True)
class HealthConfig:
    enabled: bool = True
    health_check_interval_s: float = 1.0
    health_check_timeout_s: float = 3.0
    health_window_size: int = 8
    failure_threshold: int = 2
    passive_enabled: bool = True
    passive_window_s: float = 10.0
    passive_failure_threshold: int = 64
    initial_cooldown_s: float = 1.0
    max_cooldown_s: float = 30.0
    backoff_factor: float = 2.0
    stable_reset_after_s: float = 60.0


@dataclass(frozen=True)
class StoreConfig:
    storage_backends: Sequence[str]
    io_direct: bool = True
    timeout_ms: int = 30_000
    lookup_timeout_ms: int = 1_000
    posix_data_trans_concurrency: int = 16
    posix_lookup_concurrency: int = 8
    max_queued_blocks: int = 262_144
    io_buffer_mb: int = 192
    store_health: HealthConfig = HealthConfig()
    store_pipeline: str = PIPELINES[0]
    posix_capacity_gb: float = 0.0
    cache_buffer_capacity_gb: float | None = None
    cache_stream_number: int = 4
    cuda_copy: str = "auto"
    # Where the directories were named, for errors that are found later.
    origin: str = field(default="storage_backends", compare=False)
    master_server_address: str = ""
    local_hostname: str = ""  # by default, our address on the route to the master
    metadata_server: str = "P2PHANDSHAKE"
    protocol: str = "tcp"
    device_name: str = ""
    global_segment_size_gb: float | None = None
    replica_num: int = 1
    cache_policy: str = CACHE_POLICIES[0]
    cache_policy_directory: str | None = None
    max_age_hours: float = 0.0
    # Whether this process looks through the directories for expired blocks.
    sweeps: bool = field(default=True, compare=False)
    copy_timeout_ms: int = 5_000

    def __post_init__(self) -> None:
        if isinstance(self.storage_backends, (str, os.PathLike)):
            raise TypeError("storage_backends is a list of directories, not one path")
        if self.store_pipeline not in PIPELINES:
            raise ValueError(f"store_pipeline is one of {PIPELINES}, not {self.store_pipeline!r}")
        if bool(self.storage_backends) != self.store_pipeline.endswith("Posix"):
            raise ValueError("storage_backends and the Posix stage each need the other")
        if bool(self.master_server_address) != self.uses_mooncake:
            raise ValueError("master_server_address and the Mooncake stage each need the other")
        if self.cache_policy not in CACHE_POLICIES:
            raise ValueError(f"cache_policy is one of {CACHE_POLICIES}, not {self.cache_policy!r}")
        if not 0 <= self.max_age_hours <= MOST_HOURS:
            raise ValueError(f"max_age_hours is from 0 to {MOST_HOURS}, not {self.max_age_hours}")
        # A directory's path decides which blocks it gets, so spell it one way.
        roots = tuple(os.path.abspath(os.path.expanduser(root)) for root in self.storage_backends)
        object.__setattr__(self, "storage_backends", roots)

    @property
    def caches(self) -> bool:
        return self.store_pipeline.startswith("Cache")

    @property
    def learns(self) -> bool:
        return self.caches and self.cache_policy == "learned"

    @property
    def lessons_root(self) -> str | None:
        """Where the learned policy keeps what it knows, if anywhere."""
        if not self.learns:
            return None
        if self.cache_policy_directory:
            return os.path.abspath(os.path.expanduser(self.cache_policy_directory))
        return min(self.storage_backends, default=None)

    @property
    def uses_mooncake(self) -> bool:
        return "Mooncake" in self.store_pipeline

    @property
    def is_shared(self) -> bool:
        """Whether other processes can see some stage's blocks."""
        return self.uses_mooncake or bool(self.storage_backends)

    @property
    def compresses(self) -> bool:
        return "Compress" in self.store_pipeline

    @property
    def capacity_bytes(self) -> int:
        return math.ceil(self.posix_capacity_gb * GIB)

    def for_lookups(self) -> StoreConfig:
        """The shared stages, for a process that holds, evicts and lends nothing."""
        pipeline = self.store_pipeline.removeprefix("Cache|").removeprefix("Compress|")
        return dataclasses.replace(
            self,
            store_pipeline=pipeline,
            posix_capacity_gb=0,
            global_segment_size_gb=0,
            sweeps=False,
        )


@dataclass(frozen=True)
class Settings:
    store: StoreConfig
    cache_namespace: str = ""
    persist_token_threshold: int = 0
    # One for each setting that was accepted but changes nothing.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    use_layerwise: bool = False
    hybrid_linear_attention_layerwise: bool = True
    enable_metrics: bool = True
    handoff_timeout_ms: int = 10_000
    enable_record_traces: bool = False
    trace_directory: str = "ucm-traces"
    trace_capacity_gb: float = 1.0
    sparse: SparseConfig | None = None  # ucm_sparse_config

    def as_mapping(self) -> dict[str, Any]:
        """Every setting that has a value, in the short form that `read_mapping` takes."""
        store = dataclasses.asdict(self.store)
        del store["origin"], store["sweeps"]
        if not self.store.caches:
            del store["cache_policy"]
        for key in MOONCAKE_KEYS:
            if not self.store.uses_mooncake or store[key] == "":
                del store[key]
        return {
            **{key: value for key, value in store.items() if value not in (None, ())},
            "cache_namespace": self.cache_namespace,
            "persist_token_threshold": self.persist_token_threshold,
            "use_layerwise": self.use_layerwise,
            "hybrid_linear_attention_layerwise": self.hybrid_linear_attention_layerwise,
            "enable_metrics": self.enable_metrics,
            "handoff_timeout_ms": self.handoff_timeout_ms,
            "enable_record_traces": self.enable_record_traces,
            "trace_directory": self.trace_directory,
            "trace_capacity_gb": self.trace_capacity_gb,
            **({"ucm_sparse_config": self.sparse.as_mapping()} if self.sparse else {}),
        }
