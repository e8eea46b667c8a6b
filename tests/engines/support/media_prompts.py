"""Prompts with one media item, for each family's tiny model and each modality that it takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import transformers

from tests.cpu_engines.flagships import llm_args_of
from tests.cpu_engines.media import clip, image, sound
from tests.cpu_engines.models import prompt

BEFORE, AFTER = prompt(40), prompt(37, seed=1)  # the text around the item
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


@dataclass(frozen=True)
class MediaPrompt:
    """`data(seed)` gives the `multi_modal_data` for the `placeholder`."""

    kind: str
    placeholder: str
    data: Callable
    options: Mapping = field(default_factory=dict)  # the request's `mm_processor_kwargs`

    @property
    def llm_args(self):
        """vLLM's own prefix cache is off, so that every hit is from the store."""
        return llm_args_of(self.kind) | {"enable_prefix_caching": False}

    def build(self, model, seed=0, after=AFTER, **fields):
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
        return {
            "prompt_token_ids": [*BEFORE, *tokenizer.encode(self.placeholder), *after],
            "multi_modal_data": self.data(seed),
            "mm_processor_kwargs": dict(self.options),
            **fields,
        }


def _chunk(seed):
    return {"vision_chunk": {"type": "image", "image": image(seed), "uuid": None}}


PROMPTS = {
    "qwen3-omni audio": MediaPrompt(
        "qwen3-omni", "<|audio_start|><|audio_pad|><|audio_end|>", lambda n: {"audio": sound(n)}
    ),
    "qwen3-omni video": MediaPrompt("qwen3-omni", QWEN_VIDEO, lambda n: {"video": clip(n)}),
    # Only the sound differs, whose tokens are interleaved with those of the frames.
    "qwen3-omni audio in video": MediaPrompt(
        "qwen3-omni without deepstack",
        QWEN_VIDEO,
        lambda n: {"video": clip(0), "audio": sound(n, seconds=2)},
        {"use_audio_in_video": True},
    ),
    "qwen2.5-vl video": MediaPrompt("qwen2.5-vl", QWEN_VIDEO, lambda n: {"video": clip(n)}),
    "gemma 4 audio": MediaPrompt("gemma 4", "<|audio|>", lambda n: {"audio": sound(n)}),
    "gemma 4 video": MediaPrompt("gemma 4", "<|video|>", lambda n: {"video": clip(n, frames=2)}),
    "gemma 4 image": MediaPrompt("gemma 4", "<|image|>", lambda n: {"image": image(n)}),
    "kimi k2.5 image": MediaPrompt("kimi k2.5", "<|media_pad|>", _chunk),
}
