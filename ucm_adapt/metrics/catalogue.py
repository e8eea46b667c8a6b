"""Declares every metric: its name, its help text, and its kind.

A metric has the name that upstream uses only if it also has upstream's meaning, so that a dashboard
that was made for upstream never shows a wrong number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

PREFIX = "ucm:"

# Makes one value of a gauge out of several ranks' values: `sum`, `max` or `min`.
_Aggregate = Callable[[Iterable[float]], float]

# Each table maps a metric's name to its help text. A histogram has its buckets beside the text, and
# a gauge the way in which its ranks' values are aggregated.
COUNTERS: dict[str, str] = {}
HISTOGRAMS: dict[str, tuple[str, tuple[float, ...]]] = {}
GAUGES: dict[str, tuple[str, _Aggregate]] = {}

_MILLISECONDS = (0.25, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000)
_RATIOS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)


def _counter(name: str, help_text: str) -> str:
    COUNTERS[name] = help_text
    return name


def _histogram(name: str, help_text: str, buckets: tuple[float, ...] = _MILLISECONDS) -> str:
    HISTOGRAMS[name] = help_text, buckets
    return name


def _gauge(name: str, help_text: str, aggregate: _Aggregate) -> str:
    GAUGES[name] = help_text, aggregate
    return name


QUERY_TOKENS = _counter("total_prefix_query_tokens_total", "Prompt tokens")
LOCAL_HIT_TOKENS = _counter("gpu_hbm_hit_tokens_total", "Prompt tokens in the engine's own cache")
HIT_TOKENS = _counter("ucm_hit_tokens_total", "Further prompt tokens found in the store")
QUERY_BLOCKS = _counter("total_prefix_query_blocks_total", "Whole blocks of prompts")
LOCAL_HIT_BLOCKS = _counter("gpu_hbm_hit_blocks_total", "Blocks in the engine's own cache")
HIT_BLOCKS = _counter("ucm_hit_blocks_total", "Further blocks found in the store")
HIT_RATES = _histogram("interval_lookup_hit_rates", "Each prompt's share from the store", _RATIOS)

LOOKUP_MS = _histogram("lookup_duration_ms", "Time of a request's slowest lookup in storage")
LOOKUP_ERRORS = _counter("connector_lookup_errors_total", "Lookups that failed or were late")

LOAD_BLOCKS = _counter("load_blocks_total", "Blocks verified and copied to the engine")
LOAD_BYTES = _counter("load_bytes_total", "Bytes verified and copied to the engine")
LOAD_MS = _histogram("load_duration_ms", "Time of a load")
FAILED_LOADS = _counter("connector_load_invalid_requests_total", "Loads that fell short")
RECOMPUTED_BLOCKS = _counter("connector_load_invalid_blocks_total", "Hit blocks left to recompute")

DECLINED_TOKENS = _counter("declined_hit_tokens_total", "Stored tokens left to compute, for speed")
ENDED_TOKENS = _counter("ended_load_tokens_total", "Hit tokens computed as their load fell behind")
TOO_SLOW = _gauge("storage_too_slow", "1 while loading from storage is slower than prefill", max)
LOAD_RATE = _gauge("storage_tokens_per_second", "Measured speed of loads from storage", min)
PREFILL_RATE = _gauge("prefill_tokens_per_second", "Measured speed of prefill", min)

SAVE_BLOCKS = _counter("save_blocks_total", "Blocks that saves stored, or found stored")
SAVE_BYTES = _counter("save_bytes_total", "Bytes that saves stored, or found stored")
SAVE_MS = _histogram("save_duration", "Time of a save, in milliseconds")
DROPPED_BLOCKS = _counter("save_dropped_blocks_total", "Blocks whose save was dropped or failed")

HANDOFF_MS = _histogram("handoff_wait_duration_ms", "Time waited for a prefill server's blocks")
MISSED_HANDOFFS = _counter("handoff_missed_total", "Requests whose prefilled blocks did not come")

STATE = _gauge("store_state", "0 if storage is well, 1 if it gives errors, 2 if given up", max)

EVICTED_FILES = _counter("posix_evicted_files_total", "Files evicted by this server")
EVICTED_BYTES = _counter("posix_evicted_bytes_total", "Bytes of the files evicted by this server")
EXPIRED_FILES = _counter("posix_expired_files_total", "Expired files removed by this server")
LIMIT_BYTES = _gauge("posix_store_limit_bytes", "Size at which the files are kept", min)

CACHE_MISSES = _counter("cache_lookup_miss_blocks_total", "Blocks not found in the cache tier")


class Tier(NamedTuple):
    """The names of one tier's metrics. Each field is named after its source in `StageStats`."""

    lookup_blocks: str
    lookup_hits: str
    loaded_blocks: str
    loaded_bytes: str
    dumped_blocks: str
    dumped_bytes: str
    damaged_blocks: str
    errors: str
    used_bytes: str
    capacity_bytes: str


def _tier(name: str, loaded_bytes: str, dumped_bytes: str, aggregate: _Aggregate) -> Tier:
    """Declares a tier's metrics. Upstream names the two byte counters differently in each tier."""
    tier = f"the {name} tier"
    return Tier(
        _counter(f"{name}_lookup_query_blocks_total", f"Blocks looked up in {tier}"),
        _counter(f"{name}_lookup_hit_blocks_total", f"Blocks found in {tier}"),
        _counter(f"{name}_served_blocks_total", f"Blocks that {tier} held and delivered"),
        _counter(f"{name}_{loaded_bytes}_total", f"Bytes that {tier} held and delivered"),
        _counter(f"{name}_stored_blocks_total", f"Blocks written to {tier}"),
        _counter(f"{name}_{dumped_bytes}_total", f"Bytes written to {tier}"),
        _counter(f"{name}_damaged_blocks_total", f"Blocks of {tier} that failed verification"),
        _counter(f"{name}_io_errors_total", f"Operations that {tier} failed"),
        _gauge(f"{name}_store_used_bytes", f"Bytes held in {tier}", aggregate),
        _gauge(f"{name}_store_capacity_bytes", f"Capacity of {tier}", aggregate),
    )


# Each rank has a memory tier of its own, so its sizes are summed. All ranks see the same files and
# the same Mooncake cluster, so there the largest reading is taken.
TIERS = {
    "cache": _tier("cache", "served_bytes", "dump_bytes", sum),
    "posix": _tier("posix", "s2h_bytes", "h2s_bytes", max),
    "mooncake": _tier("mooncake", "served_bytes", "dump_bytes", max),
}
HEALTH = {
    name: _gauge(f"{name}_store_health", f"0 while the {name} tier is given up, or else 1", min)
    for name in ("posix", "mooncake")
}
