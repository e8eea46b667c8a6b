"""The product's settings once they have been read. Each field is named after its key."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ucm_adapt.setting_fields import setting, setting_specs
from ucm_adapt.sparse.config import SparseConfig
from ucm_adapt.store.options import MOONCAKE_KEYS, StoreConfig


@dataclass(frozen=True)
class Settings:
    """The top-level keys, with the store's settings and those of sparse attention inside.

    Callers may pass fields by position, so a new field goes last.
    """

    store: StoreConfig
    cache_namespace: str = setting("")
    persist_token_threshold: int = setting(0)
    # Not a setting: a message for each key that was accepted but has no effect.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    use_layerwise: bool = setting(False)
    hybrid_linear_attention_layerwise: bool = setting(True)
    enable_metrics: bool = setting(True, may_be_empty=True)
    handoff_timeout_ms: int = setting(10_000)
    enable_record_traces: bool = setting(False, may_be_empty=True)
    trace_directory: str = setting("ucm-traces")
    trace_capacity_gb: float = setting(1.0, minimum=0.000001)
    # The key is `ucm_sparse_config`, which `ucm_adapt.config.sparse` reads.
    sparse: SparseConfig | None = None
    chunk_tokens: int = setting(256, minimum=1, maximum=4096)
    load_policy: str = setting("auto", choices=("auto", "always"))
    # Not a setting: the top-level keys that the configuration has, even if with their defaults.
    given: frozenset[str] = field(default=frozenset(), compare=False)

    def as_mapping(self) -> dict[str, Any]:
        """Every setting that has a value, in the short form that `read_mapping` accepts."""
        mapping = _store_mapping(self.store)
        mapping |= {key: getattr(self, key) for key in setting_specs(Settings)}
        if self.sparse:
            mapping["ucm_sparse_config"] = self.sparse.as_mapping()
        return {key: value for key, value in mapping.items() if value not in (None, ())}


def _store_mapping(store: StoreConfig) -> dict[str, Any]:
    values = dataclasses.asdict(store)
    mapping = {key: values[key] for key in setting_specs(StoreConfig)}
    if not store.has_memory_tier:
        del mapping["cache_policy"]
    for key in MOONCAKE_KEYS:
        if not store.uses_mooncake or mapping[key] == "":
            del mapping[key]
    return mapping
