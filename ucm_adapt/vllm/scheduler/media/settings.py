"""Digests of what the server does to the media items of each modality, which their hashes omit.

vLLM's hash covers an item's content and the options of its request. Audio is hashed after it has
been decoded and resampled, and the images of a `vision_chunk` by their pixels.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import flag
from ucm_adapt.keys import digest
from ucm_adapt.model.configs import portable
from ucm_adapt.vllm.namespace.fields import image_settings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, MultiModalConfig, VllmConfig

# A checkpoint sets its frame rate, resolution and mel filters in any of these.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def by_modality(config: VllmConfig) -> dict[str, bytes]:
    """The image settings have all of `--mm-processor-kwargs` and `--media-io-kwargs`."""
    image = image_settings(config)
    other = _extended(image, _processor_files(config.model_config))
    video = _extended(other, _video_settings(config.model_config.multimodal_config))
    return {"image": image, "vision_chunk": other, "audio": other, "video": video}


def _extended(base: bytes, settings: object) -> bytes:
    return digest(base, json.dumps(portable(settings), sort_keys=True).encode())


def _processor_files(model: ModelConfig) -> list[object]:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    if model.multimodal_config is None:
        return []
    return [get_hf_file_to_dict(name, model.model, model.revision) for name in _PROCESSOR_FILES]


def _video_settings(media: MultiModalConfig | None) -> dict[str, object]:
    """Which loader picks a video's frames, and which of their tokens are then pruned."""
    from vllm import envs

    settings: dict[str, object] = {"loader": envs.VLLM_VIDEO_LOADER_BACKEND}
    if media is not None and media.is_multimodal_pruning_enabled():
        settings["pruning_rate"] = media.video_pruning_rate
        if flag("vllm", "has_video_pruning_method"):
            settings["pruning_method"] = media.video_pruning_method
    return settings
