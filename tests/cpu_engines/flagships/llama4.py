"""Llama 4, in which three layers of every four attend only within a chunk of the prompt."""

import transformers

from tests.cpu_engines.flagships import Flagship

CONFIG = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size_mlp": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    # Experts have no KV, and need a process group that a test's earlier engines may not have made.
    "moe_layers": [],
    "interleave_moe_layer_step": 0,
    "initializer_range": 0.2,
    "max_position_embeddings": 1024,
    "attention_chunk_size": 64,
}


def _write(directory, **sizes):
    config = transformers.Llama4TextConfig(**CONFIG | sizes)
    transformers.Llama4ForCausalLM(config).save_pretrained(directory)


KINDS = {"llama 4": Flagship(_write)}
