"""Finds what in a launch's configuration rules out layerwise loads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.switch import patching_enabled
from ucm_adapt.config import Settings
from ucm_adapt.vllm.startup import speculation, support

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def obstacles(settings: Settings, *, has_states: bool, has_draft: bool) -> list[str]:
    """Lists the reasons against layerwise loads, in words for the log."""
    reasons = {
        # vLLM can build its configuration before it loads plugins, so the variable counts too.
        "it needs ENABLE_UCM_PATCH=1": not (is_active("vllm") or patching_enabled()),
        "hybrid_linear_attention_layerwise is off": (
            has_states and not settings.hybrid_linear_attention_layerwise
        ),
        "Mooncake gives whole blocks, so it needs the Cache stage in front": (
            settings.store.store_pipeline.startswith("Mooncake")
        ),
        "a draft model runs after the pass": has_draft,
    }
    return [reason for reason, applies in reasons.items() if applies]


def is_possible(settings: Settings, config: VllmConfig | None) -> bool:
    """Whether loads may be layerwise. If `config` is None, only our settings can rule that out."""
    has_states = config is not None and support.declares_states(config)
    has_draft = config is not None and speculation.has_draft(config)
    return settings.use_layerwise and not obstacles(
        settings, has_states=has_states, has_draft=has_draft
    )
