"""The connectors that the simulator can run, each with the same host memory."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from benchmarks.fleet.hardware import HOST_TIER_BYTES, SCALE
from tests.cpu_engines.server import connector
from ucm_adapt.sizes import GIB

_TINY_TIER_BYTES = HOST_TIER_BYTES // SCALE


@dataclass(frozen=True)
class NoCache:
    """vLLM with only its own prefix cache, in the GPU's memory."""

    header_bytes: ClassVar[int] = 0

    def __str__(self) -> str:
        return "no cache"

    def kv_transfer(self, directory: Path) -> None:
        return None


@dataclass(frozen=True)
class Ours:
    """Our connector with its defaults, but for `settings` and the size of the memory tier."""

    settings: Mapping[str, object] = field(default_factory=dict, hash=False)

    # A file's header and its padding together take one page.
    header_bytes: ClassVar[int] = 4096

    def __str__(self) -> str:
        return "ucm-adapt"

    def kv_transfer(self, directory: Path) -> dict[str, Any]:
        settings: dict[str, object] = {"storage_backends": str(directory), **self.settings}
        if "Cache" in str(settings.get("store_pipeline", "Cache")):
            settings.setdefault("cache_buffer_capacity_gb", _TINY_TIER_BYTES / GIB)
        return connector(settings, "ucm_adapt.vllm")


@dataclass(frozen=True)
class Peer:
    """vLLM's `OffloadingConnector` with its file tier.

    It has `threads` threads for reads, and as many for writes. With `backpressure`, it drops saves
    while they are slower than vLLM's default for a tier of that locality, "LOCAL" or "REMOTE".
    """

    chunk_tokens: int = 256
    threads: int = 16
    backpressure: str | None = None

    header_bytes: ClassVar[int] = 0

    def __str__(self) -> str:
        dropping = f", {self.backpressure.lower()} backpressure" if self.backpressure else ""
        return f"peer ({self.chunk_tokens} tokens, {self.threads} threads{dropping})"

    def kv_transfer(self, directory: Path) -> dict[str, Any]:
        tier: dict[str, object] = {
            "type": "fs",
            "root_dir": str(directory),
            "n_read_threads": self.threads,
            "n_write_threads": self.threads,
        }
        if self.backpressure:
            tier["backpressure"] = self._scaled_backpressure()
        return {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "engine_id": str(uuid.uuid4()),
            "kv_connector_extra_config": {
                "spec_name": "TieringOffloadingSpec",
                "cpu_bytes_to_use": _TINY_TIER_BYTES,
                "block_size": self.chunk_tokens,
                "secondary_tiers": [tier],
            },
        }

    def _scaled_backpressure(self) -> dict[str, object]:
        """The water marks are in seconds for each MiB, so they grow as the bytes shrink."""
        from vllm.v1.kv_offload.tiering.backpressure import EMABackpressureDetector

        defaults = EMABackpressureDetector.default_config("fs", locality=self.backpressure)
        marks = {mark: defaults[mark] * SCALE for mark in ("high_water_s", "low_water_s")}
        return {"backpressure_cls": EMABackpressureDetector.__name__, **marks}


Contender = NoCache | Ours | Peer
