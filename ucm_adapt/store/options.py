"""The settings of a store, with their defaults and the values that they accept.

Each field is named after its key, and docs/configuration.md says what it means. `NewPipeline`, in
store/python/pipeline.cc, reads fields and properties of these classes by name.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from ucm_adapt.setting_fields import Pattern, setting, setting_specs
from ucm_adapt.sizes import GIB

# The first pipeline and the first policy are the defaults.
PIPELINES = (
    *("Cache|Posix", "Posix", "Cache", "Cache|Compress|Posix", "Compress|Posix"),
    *("Mooncake", "Mooncake|Posix", "Cache|Mooncake", "Cache|Mooncake|Posix"),
)
CACHE_POLICIES = ("learned", "lru")
# The copy paths of the CUDA driver, in the order of the C++ enum `ucm::CudaCopy`.
DRIVER_COPIES = ("auto", "plain", "batch", "kernel")
CUDA_COPIES = (*DRIVER_COPIES, "torch")
# The limit of `max_age_hours`. In nanoseconds, it still fits the native store's 64-bit clock.
MAX_HOURS = 1_000_000

_CACHE, _POSIX, _MOONCAKE = ("Cache",), ("Posix",), ("Mooncake",)

_HOST = r"([\w.-]+|\[[0-9a-fA-F:.]+\])"
# A colon and a number from 1 to 65535.
_PORT = r":([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_SERVERS = rf"{_HOST}{_PORT}([;,]{_HOST}{_PORT})*"
_MASTER = Pattern(rf"{_HOST}{_PORT}|(etcd|redis|k8s)://[!-~]+", "HOST:PORT, or an etcd:// address")
_HOSTNAME = Pattern(rf"{_HOST}({_PORT})?", "a host's name or address")
_METADATA_SERVER = Pattern(rf"P2PHANDSHAKE|\w+://[!-~]+|{_SERVERS}", '"P2PHANDSHAKE" or a URL')
_RDMA_DEVICES = Pattern(r"[\w.,-]*", 'RDMA devices, joined by ","')


@dataclass(frozen=True)
class HealthConfig:
    """The keys of `store_health`, which tune the health probes and the circuit breaker."""

    enabled: bool = setting(True)
    health_check_interval_s: float = setting(1.0, minimum=0.001, maximum=3600)
    health_check_timeout_s: float = setting(3.0, minimum=0.001, maximum=3600)
    health_window_size: int = setting(8, minimum=1)
    failure_threshold: int = setting(2, minimum=1)
    passive_enabled: bool = setting(True)
    passive_window_s: float = setting(10.0, minimum=0.001, maximum=86400)
    passive_failure_threshold: int = setting(64, minimum=1)
    initial_cooldown_s: float = setting(1.0, maximum=86400)
    max_cooldown_s: float = setting(30.0, maximum=86400)
    backoff_factor: float = setting(2.0, minimum=1, maximum=100)
    stable_reset_after_s: float = setting(60.0, maximum=86400)


@dataclass(frozen=True)
class StoreConfig:
    """The keys of `ucm_connector_config`, which describe one store.

    The constructor checks only that the fields agree with each other. The limits below are checked
    when `ucm_adapt.config` reads a user's settings. Callers may pass fields by position, so a new
    field goes last.
    """

    storage_backends: Sequence[str] = setting(stages=_POSIX)
    io_direct: bool = setting(True, stages=_POSIX)
    timeout_ms: int = setting(30_000, minimum=1)
    lookup_timeout_ms: int = setting(1_000, minimum=1)
    posix_data_trans_concurrency: int = setting(16, minimum=1, maximum=1024, stages=_POSIX)
    posix_lookup_concurrency: int = setting(64, minimum=1, maximum=1024, stages=_POSIX)
    max_queued_blocks: int = setting(262_144, minimum=1)
    io_buffer_mb: int = setting(192, minimum=1, maximum=2**20, stages=_POSIX + _MOONCAKE)
    store_health: HealthConfig = setting(HealthConfig(), stages=_POSIX + _MOONCAKE)
    store_pipeline: str = setting(PIPELINES[0], choices=PIPELINES)
    posix_capacity_gb: float = setting(0.0, stages=_POSIX)
    # None leaves the size to `host_memory.cache_bytes`.
    cache_buffer_capacity_gb: float | None = setting(None, minimum=0.0001, stages=_CACHE)
    cache_stream_number: int = setting(4, minimum=1, maximum=64)
    cuda_copy: str = setting("auto", choices=CUDA_COPIES)
    # Not a setting: where the user wrote `storage_backends`, such as "ucm.yaml:4". An error about
    # a directory is found after the file has been read, and still names that line.
    origin: str = field(default="storage_backends", compare=False)
    master_server_address: str = setting("", pattern=_MASTER, stages=_MOONCAKE, may_be_empty=True)
    # An empty name means this host's address on the route to Mooncake's master.
    local_hostname: str = setting("", pattern=_HOSTNAME, stages=_MOONCAKE, may_be_empty=True)
    metadata_server: str = setting(
        "P2PHANDSHAKE", pattern=_METADATA_SERVER, stages=_MOONCAKE, may_be_empty=True
    )
    protocol: str = setting("tcp", choices=("tcp", "rdma"), stages=_MOONCAKE, may_be_empty=True)
    device_name: str = setting("", pattern=_RDMA_DEVICES, stages=_MOONCAKE, may_be_empty=True)
    # None leaves the size to `host_memory.lent_bytes`.
    global_segment_size_gb: float | None = setting(None, stages=_MOONCAKE, may_be_empty=True)
    replica_num: int = setting(1, minimum=1, maximum=64, stages=_MOONCAKE, may_be_empty=True)
    cache_policy: str = setting(CACHE_POLICIES[0], choices=CACHE_POLICIES, stages=_CACHE)
    cache_policy_directory: str | None = setting(None, stages=_CACHE)
    max_age_hours: float = setting(0.0, maximum=MAX_HOURS, stages=_CACHE + _POSIX)
    # Not a setting: whether this process takes part in removing expired files.
    sweeps: bool = field(default=True, compare=False)
    copy_timeout_ms: int = setting(5_000, minimum=1, maximum=3_600_000)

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
        if not 0 <= self.max_age_hours <= MAX_HOURS:
            raise ValueError(f"max_age_hours is from 0 to {MAX_HOURS}, not {self.max_age_hours}")
        # A hash of a directory's path decides which blocks go there, so "/mnt/a" and "/mnt/a/"
        # must become the same text.
        roots = tuple(os.path.abspath(os.path.expanduser(root)) for root in self.storage_backends)
        object.__setattr__(self, "storage_backends", roots)

    @property
    def has_memory_tier(self) -> bool:
        """Whether the pipeline has the Cache stage."""
        return self.store_pipeline.startswith("Cache")

    @property
    def uses_learned_policy(self) -> bool:
        return self.has_memory_tier and self.cache_policy == "learned"

    @property
    def policy_state_root(self) -> str | None:
        """The directory under which the learned policy saves its state, or None if it does not."""
        if not self.uses_learned_policy:
            return None
        if self.cache_policy_directory:
            return os.path.abspath(os.path.expanduser(self.cache_policy_directory))
        return min(self.storage_backends, default=None)

    @property
    def uses_mooncake(self) -> bool:
        return "Mooncake" in self.store_pipeline

    @property
    def is_shared(self) -> bool:
        """Whether the pipeline has a stage whose blocks other processes can see."""
        return self.uses_mooncake or bool(self.storage_backends)

    @property
    def compresses(self) -> bool:
        return "Compress" in self.store_pipeline

    @property
    def capacity_bytes(self) -> int:
        """`posix_capacity_gb` in bytes. 0 means no limit."""
        return math.ceil(self.posix_capacity_gb * GIB)

    def for_lookups(self) -> StoreConfig:
        """The settings for a process that only looks blocks up, such as vLLM's scheduler.

        Such a process opens only the shared stages. It has no memory tier, evicts no file and
        lends Mooncake no memory.
        """
        pipeline = self.store_pipeline.removeprefix("Cache|").removeprefix("Compress|")
        return dataclasses.replace(
            self,
            store_pipeline=pipeline,
            posix_capacity_gb=0,
            global_segment_size_gb=0,
            sweeps=False,
        )


# The settings that only the Mooncake stage reads. They are all passed to its agent processes.
MOONCAKE_KEYS = tuple(
    key for key, spec in setting_specs(StoreConfig).items() if spec.stages == _MOONCAKE
)
