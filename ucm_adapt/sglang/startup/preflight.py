"""Refuses a launch before its weights load, by the rules that the backend applies afterwards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sglang.srt.managers.scheduler import Scheduler

from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.matrix import variant
from ucm_adapt.config import Settings
from ucm_adapt.errors import ConfigError
from ucm_adapt.sglang import events as live
from ucm_adapt.sglang.runtime import ranks
from ucm_adapt.sglang.runtime.launch import Resolved, resolved
from ucm_adapt.sglang.startup import support
from ucm_adapt.sglang.startup import unused_backend as presence
from ucm_adapt.sglang.storage import settings
from ucm_adapt.store import mooncake, mounts
from ucm_adapt.traces import require_trace_directory


def _accepted_settings(scheduler: Scheduler, extra_config: Mapping[str, Any]) -> Settings:
    """Raises unless we can serve this launch with them."""
    accepted = settings.read(extra_config)
    support.require_supported_flags(scheduler, accepted.store)
    return accepted


def require_sound_launch() -> None:
    """A collective call if the launch names us, so that one host's refusal stops the others too."""
    scheduler: Scheduler | None = enclosing(Scheduler)
    if scheduler is None:
        return
    flags = resolved()
    extra_config = _our_extra_config(flags)
    if extra_config is None:
        return
    presence.require_by_flags()
    support.require_ranks_in_step(scheduler)
    ranks.gather(lambda: _require_host(_accepted_settings(scheduler, extra_config)))


def require_backend(scheduler: Scheduler) -> None:
    """Once SGLang has built its tree, which is when it builds a backend if it ever does."""
    if not live.backends and _our_extra_config(resolved()) is not None:
        raise presence.absence(scheduler)


def _our_extra_config(flags: Resolved) -> dict[str, Any] | None:
    """As SGLang will pass it to the backend, or None if the backend is not ours."""
    if flags.storage_backend not in (settings.NAME, "dynamic"):
        return None
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    try:
        parsed, *_ = HybridCacheController.parse_storage_backend_extra_config(flags.extra_config)
    except Exception as error:  # each format has errors of its own
        if flags.storage_backend == settings.NAME and flags.has_hicache:
            raise ConfigError(f"{settings.FLAG}: SGLang cannot read it: {error}") from error
        return None  # it may be another backend's, and SGLang reports it in its turn
    if not settings.is_ours(flags.storage_backend, parsed):
        return None
    return {key: value for key, value in parsed.items() if key not in _keys_taken_later()}


def _require_host(accepted: Settings) -> None:
    """What the store and the recorder will need of this host. Neither is left open."""
    mounts.require_directories(accepted.store)
    if accepted.store.uses_mooncake:
        mooncake.require_package()
    if accepted.enable_record_traces and ranks.leads_attention():
        require_trace_directory(accepted.trace_directory)


def takes_a_prefetch_limit() -> tuple[str, ...]:
    return ("tp_lcm_size", "prefetch_timeout_max")


def takes_no_prefetch_limit() -> tuple[str, ...]:
    return ("tp_lcm_size",)


# SGLang's own keys that the parser above leaves in, and that never reach a backend.
_keys_taken_later = variant("sglang", takes_a_prefetch_limit, takes_no_prefetch_limit)
