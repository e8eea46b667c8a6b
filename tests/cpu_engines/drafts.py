"""Settings for speculative decoding, as values for vLLM's `speculative_config`."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}


def make_draft(directory, model):
    """Write a random EAGLE head. It has one attention layer, and therefore KV of its own."""
    target = transformers.AutoConfig.from_pretrained(model)
    shared = (
        *("vocab_size", "hidden_size", "intermediate_size", "head_dim", "initializer_range"),
        *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    )
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=1,
        **{name: getattr(target, name) for name in shared},
    )
    torch.manual_seed(1)
    weights = transformers.LlamaModel(config).layers.state_dict(prefix="layers.")
    del weights["layers.0.input_layernorm.weight"]  # EAGLE's first layer has no input norm.
    weights["fc.weight"] = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
    config.save_pretrained(directory)
    save_file(weights, Path(directory, "model.safetensors"), {"format": "pt"})
    return {"method": "eagle", "model": str(directory), "num_speculative_tokens": 2}
