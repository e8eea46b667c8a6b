"""Random draft models for the dense test model, with the flags that give them to SGLang."""

from typing import NamedTuple

import safetensors.torch

from tests.cpu_engines.flagships.random_checkpoint import prefixed, write_checkpoint
from tests.cpu_engines.models import SIZES

CHAIN = (
    *("--speculative-num-steps", 2, "--speculative-eagle-topk", 1),
    *("--speculative-num-draft-tokens", 3),
)
_HIDDEN, _INNER = SIZES["hidden_size"], SIZES["intermediate_size"]
_QUERY, _KEY = (
    SIZES[heads] * SIZES["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads")
)
_LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "dtype": "float32"}


class Draft(NamedTuple):
    flags: tuple
    architecture: str


def sharpen_attention(directory, layer=""):
    """Makes a draft's attention decide its proposals. An average over a long prompt is too small.

    In a model that has a draft layer of its own, `layer` is a part of that layer's names.
    """
    file = directory / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    for name, weight in weights.items():
        if layer in name and name.endswith(("v_proj.weight", "q_b_proj.weight", "o_proj.weight")):
            weight *= 8
    safetensors.torch.save_file(weights, file, {"format": "pt"})


def _layer(inputs=_HIDDEN):
    return {
        "self_attn.q_proj.weight": (_QUERY, inputs),
        "self_attn.k_proj.weight": (_KEY, inputs),
        "self_attn.v_proj.weight": (_KEY, inputs),
        "self_attn.o_proj.weight": (_HIDDEN, _QUERY),
        "post_attention_layernorm.weight": (_HIDDEN,),
        "mlp.gate_proj.weight": (_INNER, _HIDDEN),
        "mlp.up_proj.weight": (_INNER, _HIDDEN),
        "mlp.down_proj.weight": (_HIDDEN, _INNER),
    }


def _write(directory, algorithm, architecture, config, shapes, *flags):
    write_checkpoint(directory, config | {"architectures": [architecture]}, shapes)
    sharpen_attention(directory)
    named = ("--speculative-algorithm", algorithm, "--speculative-draft-model-path", directory)
    return Draft((*named, *flags), architecture)


def eagle(directory):
    shapes = prefixed("layers.0", _layer()) | {
        "fc.weight": (_HIDDEN, 2 * _HIDDEN),
        "fc.bias": (_HIDDEN,),
    }
    return _write(directory, "EAGLE", "LlamaForCausalLMEagle", _LLAMA, shapes, *CHAIN)


def eagle3(directory):
    norms = dict.fromkeys(("input_layernorm.weight", "hidden_norm.weight"), (_HIDDEN,))
    shapes = prefixed("midlayer", _layer(2 * _HIDDEN) | norms) | {
        "fc.weight": (_HIDDEN, 2 * _HIDDEN),
        "norm.weight": (_HIDDEN,),
        "lm_head.weight": (SIZES["vocab_size"], _HIDDEN),
    }
    config = _LLAMA | {
        "draft_vocab_size": SIZES["vocab_size"],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]},
    }
    return _write(directory, "EAGLE3", "LlamaForCausalLMEagle3", config, shapes, *CHAIN)


def dflash(directory):
    """Its KV at a token comes from the model's hidden states there, and not from the next token."""
    norms = dict.fromkeys(
        ("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (SIZES["head_dim"],)
    )
    shapes = prefixed("layers.0", _layer() | norms | {"input_layernorm.weight": (_HIDDEN,)}) | {
        "fc.weight": (_HIDDEN, 2 * _HIDDEN),
        "hidden_norm.weight": (_HIDDEN,),
        "norm.weight": (_HIDDEN,),
    }
    config = _LLAMA | {
        "model_type": "qwen3",
        "block_size": 4,
        "num_target_layers": SIZES["num_hidden_layers"],
        "dflash_config": {"target_layer_ids": [0, 1], "mask_token_id": 0, "mask_token": "t0"},
    }
    return _write(directory, "DFLASH", "DFlashDraftModel", config, shapes)
