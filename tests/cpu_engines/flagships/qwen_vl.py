"""Qwen3-Omni, which takes audio and video, and Qwen2.5-VL, whose video tokens vLLM can prune."""

import functools

import transformers

from tests.cpu_engines.flagships import Flagship
from tests.cpu_engines.media import MEDIA_ARGS, TEXT_SIZES, tokenizer_with

_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_TEXT = TEXT_SIZES | {
    "head_dim": 16,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
}
_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "initializer_range": 0.2,
}
_OMNI_VISION = {
    "image_size": 32,
    "num_position_embeddings": 64,
    "apply_vit_abs_pos_embed": True,
}
_PIXELS = {"shortest_edge": 64, "longest_edge": 64 * 64}
# Qwen3-Omni's processor has a size of its own for video, which only this option overrides.
_OMNI_ARGS = MEDIA_ARGS | {"mm_processor_kwargs": {"size": _PIXELS}}


def _vision_processors():
    """A token stands for 8 by 8 pixels of two frames."""
    sizes = {"patch_size": 4, "size": _PIXELS}
    return {
        "image_processor": transformers.Qwen2VLImageProcessor(**sizes),
        "video_processor": transformers.Qwen2VLVideoProcessor(**sizes),
    }


def _vision_ids(tokenizer):
    return {
        "image_token_id": tokenizer.image_token_id,
        "video_token_id": tokenizer.video_token_id,
        "vision_start_token_id": tokenizer.vision_bos_token_id,
        "vision_end_token_id": tokenizer.vision_eos_token_id,
    }


def _write_omni(deepstack, directory):
    tokenizer = tokenizer_with(**_TOKENS)
    thinker = transformers.Qwen3OmniMoeThinkerConfig(
        text_config=_TEXT
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        vision_config=_VISION | _OMNI_VISION | {"deepstack_visual_indexes": deepstack},
        audio_config={
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 64,
            "d_model": 64,
            "output_dim": 64,
            "downsample_hidden_size": 8,
            "initializer_range": 0.2,
        },
        position_id_per_seconds=13,
        audio_token_id=tokenizer.audio_token_id,
        audio_start_token_id=tokenizer.audio_bos_token_id,
        audio_end_token_id=tokenizer.audio_eos_token_id,
        initializer_range=0.2,
        **_vision_ids(tokenizer),
    )
    config = transformers.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    transformers.Qwen3OmniMoeForConditionalGeneration(config).save_pretrained(directory)
    transformers.Qwen3OmniMoeProcessor(
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer=tokenizer,
        **_vision_processors(),
    ).save_pretrained(directory)


def _write_vl(directory):
    tokenizer = tokenizer_with(**_TOKENS)
    config = transformers.Qwen2_5_VLConfig(
        text_config=_TEXT,
        vision_config=_VISION | {"window_size": 16, "fullatt_block_indexes": [1]},
        **_vision_ids(tokenizer),
    )
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(directory)
    processor = transformers.Qwen2_5_VLProcessor(tokenizer=tokenizer, **_vision_processors())
    processor.save_pretrained(directory)


KINDS = {
    "qwen3-omni": Flagship(functools.partial(_write_omni, [0]), _OMNI_ARGS),
    # With DeepStack's further embeddings, some releases fail to merge a video with its sound.
    "qwen3-omni without deepstack": Flagship(functools.partial(_write_omni, []), _OMNI_ARGS),
    "qwen2.5-vl": Flagship(_write_vl, MEDIA_ARGS),
}
