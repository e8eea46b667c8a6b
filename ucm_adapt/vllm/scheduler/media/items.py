"""Keys a request's media items by vLLM's hash, their position and the server's settings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.keys import Medium
from ucm_adapt.vllm.scheduler.media import bidirectional, elsewhere, settings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, MultiModalConfig, VllmConfig
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.request import Request


class MediaItems:
    """What one server makes of the media items of its requests."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._settings = settings.by_modality(config)
        self._visual_obstacle = _visual_obstacle(config.model_config)

    def bypass_reason(self, request: Request) -> str | None:
        """Describes an item whose KV this server's keys cannot stand for, if there is one."""
        feature: MultiModalFeatureSpec
        for feature in request.mm_features:
            if self._visual_obstacle and feature.modality != "audio":
                return f"{feature.modality} input, {self._visual_obstacle}"
        return elsewhere.bypass_reason(request, self._config)

    def of(self, request: Request) -> list[Medium]:
        """Each item's part of the keys, for a request that does not bypass the cache."""
        items = []
        feature: MultiModalFeatureSpec
        for feature in request.mm_features:
            content = self._settings[feature.modality] + feature.identifier.encode()
            items.append(Medium(feature.mm_position.offset, feature.mm_position.length, content))
        return items


def _visual_obstacle(model: ModelConfig) -> str | None:
    """Why a hit could change the answer to a prompt with an image or a video, if it could."""
    if _positions_follow_steps(model):
        return "whose positions under --video-pruning-rate depend on where a hit ends"
    if bidirectional.reads_past_its_window(model):
        return "whose tokens read further back than the window that a hit restores"
    return None


def _positions_follow_steps(model: ModelConfig) -> bool:
    """Whether vLLM works out M-RoPE positions from the embeddings that each step reads.

    Once pruning is on, it does so for images as well as videos. If a hit skips a video, the text
    after it gets wrong positions. If a hit ends between two images, the second one does.
    """
    media: MultiModalConfig | None = model.multimodal_config
    return media is not None and bool(media.is_multimodal_pruning_enabled() and model.uses_mrope)
