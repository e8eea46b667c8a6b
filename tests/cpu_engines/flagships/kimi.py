"""Kimi Linear, K3 and K3.1, which alternate Kimi's delta attention (KDA) with MLA."""

import functools
import json

import safetensors.torch
import torch

from tests.cpu_engines.flagships import Flagship

HIDDEN, HEADS, HEAD, KERNEL = 64, 4, 16, 4
WIDTH = HEADS * HEAD

LINEAR = {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "vocab_size": 256,
    "hidden_size": HIDDEN,
    "intermediate_size": 2 * HIDDEN,
    "num_hidden_layers": 4,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 1024,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": HEAD,
    "qk_rope_head_dim": 16,
    "v_head_dim": HEAD,
    "mla_use_nope": True,
    "linear_attn_config": {
        "kda_layers": [1, 3],  # These count from 1.
        "full_attn_layers": [2, 4],
        "num_heads": HEADS,
        "head_dim": HEAD,
        "short_conv_kernel_size": KERNEL,
    },
}
# K3's language model has a full-rank output gate, for which vLLM builds another class of layer.
K3 = LINEAR | {
    "linear_attn_config": LINEAR["linear_attn_config"]
    | {"use_full_rank_gate": True, "gate_lower_bound": -5.0}
}
# K3.1 adds an indexer to each MLA layer. The page layouts fix the sizes of its keys and latents.
K3_1 = K3 | {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "dsa_config": {
        "dsa_layers": [2, 4],
        "index_topk": 32,
        "index_head_dim": 128,
        "index_num_heads": HEADS,
    },
}


def _random(*shape):
    return 0.2 * torch.randn(shape)


def _delta_attention(has_full_rank_gate):
    low_rank = {"g_a_proj.weight": _random(HEAD, HIDDEN), "g_b_proj.weight": _random(WIDTH, HEAD)}
    return {
        **{f"{each}_proj.weight": _random(WIDTH, HIDDEN) for each in "qkv"},
        **{f"{each}_conv1d.weight": _random(WIDTH, 1, KERNEL) for each in "qkv"},
        **({"g_proj.weight": _random(WIDTH, HIDDEN)} if has_full_rank_gate else low_rank),
        "f_a_proj.weight": _random(HEAD, HIDDEN),
        "f_b_proj.weight": _random(WIDTH, HEAD),
        "b_proj.weight": _random(HEADS, HIDDEN),
        # The state decays slowly, so a wrong state still shows many tokens later.
        "A_log": torch.zeros(1, 1, HEADS, 1),
        "dt_bias": torch.full((WIDTH,), -7.0),
        "o_norm.weight": torch.ones(HEAD),
        "o_proj.weight": _random(HIDDEN, WIDTH),
    }


def _indexer(key_size):
    return {
        "indexer.wq_b.weight": _random(HEADS * key_size, HIDDEN),
        "indexer.wk.weight": _random(key_size, HIDDEN),
        "indexer.weights_proj.weight": _random(HEADS, HIDDEN),
        "indexer.k_norm.weight": torch.ones(key_size),
    }


def _latent_attention(config):
    latent, rotary = config["kv_lora_rank"], config["qk_rope_head_dim"]
    return {
        "q_proj.weight": _random(HEADS * (HEAD + rotary), HIDDEN),
        "kv_a_proj_with_mqa.weight": _random(latent + rotary, HIDDEN),
        "kv_a_layernorm.weight": torch.ones(latent),
        "kv_b_proj.weight": torch.randn(2 * WIDTH, latent) * latent**-0.5,
        "o_proj.weight": _random(HIDDEN, WIDTH),
        **(_indexer(config["dsa_config"]["index_head_dim"]) if "dsa_config" in config else {}),
    }


def _write(config, directory):
    kda = config["linear_attn_config"]
    weights = {
        "model.embed_tokens.weight": _random(config["vocab_size"], HIDDEN),
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": _random(config["vocab_size"], HIDDEN),
    }
    for index in range(config["num_hidden_layers"]):
        if index + 1 in kda["kda_layers"]:
            attention = _delta_attention("use_full_rank_gate" in kda)
        else:
            attention = _latent_attention(config)
        layer = {
            **{f"self_attn.{name}": weight for name, weight in attention.items()},
            "mlp.gate_proj.weight": _random(2 * HIDDEN, HIDDEN),
            "mlp.up_proj.weight": _random(2 * HIDDEN, HIDDEN),
            "mlp.down_proj.weight": _random(HIDDEN, 2 * HIDDEN),
            "input_layernorm.weight": torch.ones(HIDDEN),
            "post_attention_layernorm.weight": torch.ones(HIDDEN),
        }
        weights |= {f"model.layers.{index}.{name}": weight for name, weight in layer.items()}
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, directory / "model.safetensors")


# Some releases take the padding of K3's fused projection for a weight that the checkpoint lacks.
_K3_ARGS = {"model_loader_extra_config": {"enable_weights_track": False}}
KINDS = {
    "kimi linear": Flagship(functools.partial(_write, LINEAR)),
    "kimi k3": Flagship(functools.partial(_write, K3), _K3_ARGS),
    "kimi k3.1": Flagship(
        functools.partial(_write, K3_1), _K3_ARGS | {"block_size": 64, "kv_cache_dtype": "fp8"}
    ),
}
