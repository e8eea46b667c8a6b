"""Says which methods of speculative decoding we can cache, and how far their drafts look ahead.

A draft's KV is stored with the target's. It cannot change an answer, since the target verifies
every drafted token, but wrong KV would make the draft useless.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import variant

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

# These look their drafts up in earlier tokens, and have no KV. None is a plugin's own method.
_WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "suffix", None)
# Each module of such a draft reads one token further than the one before, and drafts at least one
# token. So `num_speculative_tokens` bounds the lookahead. Newer releases declare a tighter bound,
# but to take that would rename every chunk that these launches have stored.
_AUTOREGRESSIVE = ("draft_model", "eagle", "eagle3", "mtp")


def unsupported_method(config: VllmConfig) -> str | None:
    """The launch's speculative method, if it is one that we cannot cache.

    vLLM has by now replaced a model's own name for MTP, such as `qwen3_next_mtp`, with `mtp`.
    """
    speculation: SpeculativeConfig | None = config.speculative_config
    if speculation is None or speculation.method in _WITHOUT_A_MODEL or has_draft(config):
        return None
    return str(speculation.method)


def has_draft(config: VllmConfig) -> bool:
    """Whether the launch speculates with a draft model whose lookahead we know."""
    speculation: SpeculativeConfig | None = config.speculative_config
    if speculation is None:
        return False
    return speculation.method in _AUTOREGRESSIVE or _known_lookahead(speculation) is not None


def is_autoregressive(speculation: SpeculativeConfig) -> bool:
    """Whether a draft model is of a kind that drafts token by token. A plugin's own counts too."""
    return speculation.method in (*_AUTOREGRESSIVE, None)


def lookahead(speculation: SpeculativeConfig) -> int:
    """How many later tokens the KV of a token depends on, in a draft model."""
    known = None if is_autoregressive(speculation) else _known_lookahead(speculation)
    return int(speculation.num_speculative_tokens) if known is None else known


def lookahead_by_method(speculation: SpeculativeConfig) -> int | None:
    """DFlash and DSpark project a token's KV from the target's hidden states at that very token.

    Some of these releases have `num_hash_lookahead_tokens`, but make it 0 beside our connector.
    """
    return 0 if speculation.method in ("dflash", "dspark") else None


def lookahead_as_declared(speculation: SpeculativeConfig) -> int | None:
    """Returns None for a speculator with no draft model, such as one that drafts in the target."""
    from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

    speculator = speculation.speculator_config
    if isinstance(speculator, DraftModelSpeculatorConfig):
        return int(speculator.num_hash_lookahead_tokens)
    return None


_known_lookahead = variant("vllm", lookahead_by_method, lookahead_as_declared)
