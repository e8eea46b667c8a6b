"""The resolved settings, with their defaults. A field is named after its key."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

CUDA_COPIES = ("auto", "plain", "batch", "kernel")  # in the order of ucm::CudaCopy


@dataclass(frozen=True)
class HealthConfig:
    enabled: bool = True
    health_check_interval_s: float = 1.0
    health_check_timeout_s: float = 3.0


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
    cuda_copy: str = "auto"
    cache_stream_number: int = 4
    store_health: HealthConfig = HealthConfig()
    # Where the directories were named, for errors that are found later.
    origin: str = field(default="storage_backends", compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.storage_backends, (str, os.PathLike)):
            raise TypeError("storage_backends is a list of directories, not one path")
        # A directory's path decides which blocks it gets, so spell it one way.
        roots = tuple(os.path.abspath(os.path.expanduser(root)) for root in self.storage_backends)
        object.__setattr__(self, "storage_backends", roots)


@dataclass(frozen=True)
class Settings:
    store: StoreConfig
    cache_namespace: str = ""
    persist_token_threshold: int = 0
    # One for each setting that was accepted but changes nothing.
    warnings: tuple[str, ...] = field(default=(), compare=False)

    def as_mapping(self) -> dict[str, Any]:
        """Every setting, in the short form that `read_mapping` takes."""
        store = dataclasses.asdict(self.store)
        del store["origin"]
        return {
            "store_pipeline": "Posix",
            **store,
            "cache_namespace": self.cache_namespace,
            "persist_token_threshold": self.persist_token_threshold,
        }
