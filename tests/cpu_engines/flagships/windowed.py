"""gpt-oss and Gemma 4's text model, in which every second layer has a sliding window."""

import transformers

from tests.cpu_engines.flagships import Flagship

WINDOW = 48
_SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,
    "max_position_embeddings": 1024,
}


def _write_gpt_oss(directory, **sizes):
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "swiglu_limit": 7.0}
    config = transformers.GptOssConfig(**_SIZES | experts | sizes, rope_parameters=rope)
    transformers.GptOssForCausalLM(config).save_pretrained(directory)


def _write_gemma(directory, **sizes):
    """Its two kinds of layer have heads of different sizes, and so its two pools differ too."""
    own = {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "initializer_range": 0.05}
    config = transformers.Gemma4TextConfig(**_SIZES | own | sizes)
    transformers.Gemma4ForCausalLM(config).save_pretrained(directory)


KINDS = {"gpt-oss": Flagship(_write_gpt_oss), "gemma 4 text": Flagship(_write_gemma)}
