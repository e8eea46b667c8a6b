"""Looks after models in which the tokens of an image or a video attend to each other both ways.

Such a token's KV depends on the whole of its item, as our keys do from the item's first token on.
So a hit may end inside an item. A step may not, since its tokens would not see the rest.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SchedulerConfig, SpeculativeConfig
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


def reads_past_its_window(model: ModelConfig) -> bool:
    """Whether a token reads back to the start of its image, however long the sliding window is.

    MLA's kernels do, as in DeepSeek V4 with vision, and a hit inside the image restores only the
    window. The other kernels keep within the window, or treat a longer image as causal.
    """
    return bool(model.is_mm_prefix_lm and model.is_deepseek_mla)


def item_split_at(request: Request, token: int) -> range | None:
    """The tokens of the image or video that a step would split if it ended before `token`."""
    feature: MultiModalFeatureSpec
    for feature in request.mm_features:
        position: PlaceholderRange = feature.mm_position
        item = range(position.offset, position.offset + position.length)
        if feature.modality != "audio" and item.start < token < item.stop:
            return item
    return None


def must_wait_after_hit(engine: Scheduler, request: Request, hit: int, tokens: int) -> bool:
    """Whether a first step of `tokens` would split an item whose rest can fit in a later step."""
    from vllm.v1.request import RequestStatus

    config: SchedulerConfig = engine.scheduler_config
    keeps_items_whole = (
        config.disable_chunked_mm_input and engine.vllm_config.model_config.is_mm_prefix_lm
    )
    if not (keeps_items_whole and hit) or request.status == RequestStatus.RUNNING:
        return False
    item = item_split_at(request, hit + tokens)
    return item is not None and hit in item and item.stop - hit <= _longest_step(engine)


def _longest_step(engine: Scheduler) -> int:
    """The most tokens that one request gets in a step, even on an idle server."""
    config: SchedulerConfig = engine.scheduler_config
    speculation: SpeculativeConfig | None = engine.vllm_config.speculative_config
    draft_slots = 0 if speculation is None else speculation.max_num_new_slots_for_drafting
    limits = [engine.max_num_scheduled_tokens, config.max_num_batched_tokens - draft_slots]
    if config.long_prefill_token_threshold:
        limits.append(config.long_prefill_token_threshold)
    return int(min(limits))
