"""Refuses a launch before its weights load, by the rules that the backend applies afterwards.

SGLang builds its storage backend last, which for a large model is minutes after the start. The
patches call this module first, so that a mistake in the launch line is reported at once.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sglang.srt.managers.scheduler import Scheduler

from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.matrix import flag
from ucm_adapt.config import Settings
from ucm_adapt.errors import ConfigError
from ucm_adapt.sglang.runtime import ranks
from ucm_adapt.sglang.runtime.launch import Resolved, launch_of, resolved
from ucm_adapt.sglang.startup import support, unused_backend
from ucm_adapt.sglang.storage import settings
from ucm_adapt.store import mooncake, mounts
from ucm_adapt.traces import require_trace_directory


def require_sound_launch() -> None:
    """Raises if the launch names our backend and could not be served by it.

    For such a launch this is a collective call, so that one host's refusal stops the others too.
    """
    scheduler: Scheduler | None = enclosing(Scheduler)
    if scheduler is None:
        return
    flags = resolved()
    extra_config = _our_extra_config(flags)
    if extra_config is None:
        return
    unused_backend.require_hicache_flags(
        is_decode=launch_of(scheduler).disaggregation_mode == "decode"
    )
    support.require_ranks_in_step(scheduler)
    ranks.gather(lambda: _require_host(_accepted_settings(scheduler, extra_config)))


def refuse_if_named(scheduler: Scheduler) -> None:
    """Raises if the launch names our backend. Call this if SGLang has built its tree without it.

    SGLang builds a launch's backend together with the radix tree, or for a decode server's
    offload, or never.
    """
    flags = resolved()
    if _our_extra_config(flags) is not None and not flags.offloads_decoded_pages:
        raise unused_backend.not_built_error(scheduler)


def _our_extra_config(flags: Resolved) -> dict[str, Any] | None:
    """Returns what SGLang will pass to the backend, or None if the backend is not ours."""
    if flags.storage_backend not in (settings.NAME, "dynamic"):
        return None
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    try:
        parsed, *_ = HybridCacheController.parse_storage_backend_extra_config(flags.extra_config)
    except Exception as error:  # each of the file formats raises errors of its own
        if flags.storage_backend == settings.NAME and flags.has_hicache:
            raise ConfigError(f"{settings.FLAG}: SGLang cannot read it: {error}") from error
        return None  # the text may be for another backend, and SGLang reports the error later
    if not settings.is_ours(flags.storage_backend, parsed):
        return None
    return {key: value for key, value in parsed.items() if key not in _keys_taken_later()}


def _accepted_settings(scheduler: Scheduler, extra_config: Mapping[str, Any]) -> Settings:
    """Returns our settings, or raises if they are invalid or do not suit the launch's flags."""
    accepted = settings.read(extra_config)
    support.require_supported_flags(scheduler, accepted.store)
    return accepted


def _require_host(accepted: Settings) -> None:
    """Checks that this host has what the store and the trace recorder need. Nothing stays open."""
    mounts.require_directories(accepted.store)
    if accepted.store.uses_mooncake:
        mooncake.require_package()
    if accepted.enable_record_traces and ranks.leads_attention():
        require_trace_directory(accepted.trace_directory)


def _keys_taken_later() -> tuple[str, ...]:
    """SGLang's own keys that its parser leaves in. It removes them before it builds a backend."""
    if flag("sglang", "has_prefetch_timeout_max"):
        return "tp_lcm_size", "prefetch_timeout_max"
    return ("tp_lcm_size",)
