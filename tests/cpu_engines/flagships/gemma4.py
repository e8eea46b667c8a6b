"""Gemma 4 with all its towers. The tokens of an image, or of a video's frame, attend both ways."""

import transformers

from tests.cpu_engines.flagships import Flagship
from tests.cpu_engines.media import MEDIA_ARGS, TEXT_SIZES, tokenizer_with

_TOWER = {"hidden_size": 64, "num_hidden_layers": 1, "initializer_range": 0.2}


def _write(directory):
    tokenizer = tokenizer_with(
        image_token="<|image|>",
        video_token="<|video|>",
        audio_token="<|audio|>",
        boi_token="<|image>",
        eoi_token="<image|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
    )
    config = transformers.Gemma4Config(
        text_config=TEXT_SIZES
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * ["sliding_attention", "full_attention"],
            "sliding_window": 96,
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "tie_word_embeddings": False,
        },
        vision_config=_TOWER
        | {
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "patch_size": 4,
            "position_embedding_size": 256,
            "default_output_length": 70,
        },
        audio_config=_TOWER
        | {"num_attention_heads": 2, "subsampling_conv_channels": [128, 8], "output_proj_dims": 64},
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        audio_token_id=tokenizer.audio_token_id,
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        boa_token_id=tokenizer.boa_token_id,
        eoa_token_index=tokenizer.eoa_token_id,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    transformers.Gemma4ForConditionalGeneration(config).save_pretrained(directory)
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(**sizes),
        video_processor=transformers.Gemma4VideoProcessor(**sizes),
        tokenizer=tokenizer,
        image_seq_length=70,
    ).save_pretrained(directory)


KINDS = {"gemma 4": Flagship(_write, MEDIA_ARGS)}
