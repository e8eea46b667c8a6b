"""What the tiny multimodal models share, and random images, clips and sounds for them."""

import numpy as np
import transformers
from PIL import Image

from tests.cpu_engines.models import SIZES, VOCABULARY, make_tokenizer

# Placeholders come after the words, so that no random prompt has one.
TEXT_SIZES = SIZES | {"vocab_size": VOCABULARY + 64}
# Otherwise vLLM would start by encoding the largest input that the model can take.
MEDIA_ARGS = {"skip_mm_profiling": True}
SAMPLING_RATE = 16_000


def tokenizer_with(**special_tokens):
    """The tiny tokenizer, with special tokens by role, as in `image_token="<image>"`."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer().backend_tokenizer,
        unk_token="t0",
        pad_token="t0",
        extra_special_tokens=special_tokens,
    )


def image(seed, side=64):
    return Image.fromarray(_pixels(seed, side, side))


def clip(seed, frames=4, side=50):
    """A video's frames and metadata, as vLLM's loaders return them. Every model resizes them."""
    metadata = {
        "total_num_frames": frames,
        "fps": 2.0,
        "duration": frames / 2,
        "frames_indices": list(range(frames)),
        "video_backend": "opencv",
        "do_sample_frames": False,
    }
    return _pixels(seed, frames, side, side), metadata


def sound(seed, seconds=4):
    samples = np.random.default_rng(seed).uniform(-1, 1, seconds * SAMPLING_RATE)
    return samples.astype(np.float32), SAMPLING_RATE


def _pixels(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)
