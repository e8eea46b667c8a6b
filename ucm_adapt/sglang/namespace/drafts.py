"""The fields for speculative decoding. A draft's weights are in the rank's fingerprint."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ucm_adapt.model.configs import portable
from ucm_adapt.namespace.equivalence import normalize_model_config
from ucm_adapt.sglang.runtime.drafts import draft_runners, uses_draft_model

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner
    from transformers import PretrainedConfig


def draft_fields(scheduler: Scheduler) -> dict[str, Any]:
    """Returns more fields for this rank, if the launch has a draft model.

    The algorithm counts even on a rank without draft KV, since it decides how pages are named.
    """
    if not uses_draft_model(scheduler.spec_algorithm):
        return {}
    return {
        "speculative_algorithm": scheduler.spec_algorithm.name,
        "drafts": [_describe(runner) for runner in draft_runners(scheduler)],
    }


def _describe(runner: ModelRunner) -> dict[str, Any]:
    model = runner.model_config
    config: PretrainedConfig = model.hf_config
    return {
        "model_config": normalize_model_config(portable(config.to_dict()), "context_len"),
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "kv_cache_dtype": str(runner.kv_cache_dtype),
        "attention_backends": [
            runner.prefill_attention_backend_str,
            runner.decode_attention_backend_str,
        ],
    }
