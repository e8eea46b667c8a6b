"""DeepSeek V4 and V4.1, with heads, windows and blocks of the real sizes."""

import json

import safetensors.torch
import torch

from tests.cpu_engines.flagships import Flagship

HIDDEN, HEADS, HEAD, RANK, INDEX_HEAD, EXPERTS, STREAMS, VOCABULARY = 64, 2, 512, 32, 128, 2, 4, 256

_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": HEAD,
    "qk_rope_head_dim": 64,
    "q_lora_rank": RANK,
    "o_lora_rank": RANK,
    "o_groups": HEADS,
    "sliding_window": 128,
    "index_n_heads": HEADS,
    "index_head_dim": INDEX_HEAD,
    "index_topk": 16,
    "max_position_embeddings": 16384,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 1024,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "hc_mult": STREAMS,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 1,
    "num_hash_layers": 0,
    "moe_intermediate_size": HIDDEN,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
}
# The last ratio is that of the draft layer. A ratio of 0 means a layer that has only its window.
V4 = _SHARED | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [4, 128, 4, 128, 0],
}
# Layers 2 and 4 read the compressed KV and the indexer's choice of the layer before them.
V41 = _SHARED | {
    "num_hidden_layers": 5,
    "num_nextn_predict_layers": 0,
    "compress_ratios": [0, 2, 2, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3],
}


def _matrix(rows, columns):
    return torch.randn(rows, columns) / columns**0.5


def _under(prefix, weights):
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def _mixer(name, outputs, scales):
    """The weights of a hyper-connection."""
    return {
        f"{name}_fn": _matrix(outputs, STREAMS * HIDDEN),
        f"{name}_base": torch.zeros(outputs),
        f"{name}_scale": torch.ones(scales),
    }


def _expert():
    return {f"w{number}.weight": _matrix(HIDDEN, HIDDEN) for number in (1, 2, 3)}


def _indexer():
    return {
        "wq_b.weight": _matrix(HEADS * INDEX_HEAD, RANK),
        "weights_proj.weight": _matrix(HEADS, HIDDEN),
    }


def _compressor(head, width, has_gate=True):
    gate = {"wgate.weight": _matrix(width, HIDDEN)} if has_gate else {}
    return {"wkv.weight": _matrix(width, HIDDEN), "norm.weight": torch.ones(head), **gate}


def _v4_compressor(head, ratio):
    width = 2 * head if ratio == 4 else head
    return _under("compressor", {**_compressor(head, width), "ape": _matrix(ratio, width)})


def _layer(compression):
    attention = {
        "attn_sink": torch.zeros(HEADS),
        "wq_a.weight": _matrix(RANK, HIDDEN),
        "q_norm.weight": torch.ones(RANK),
        "wq_b.weight": _matrix(HEADS * HEAD, RANK),
        "wkv.weight": _matrix(HEAD, HIDDEN),
        "kv_norm.weight": torch.ones(HEAD),
        "wo_a.weight": _matrix(HEADS * RANK, HEAD),
        # An average over a whole window is small. This makes it count in the answer.
        "wo_b.weight": 4 * _matrix(HIDDEN, HEADS * RANK),
    }
    weights = {
        **_under("attn", attention | compression),
        **_under("ffn.shared_experts", _expert()),
        **_mixer("hc_attn", (2 + STREAMS) * STREAMS, 3),
        **_mixer("hc_ffn", (2 + STREAMS) * STREAMS, 3),
        "attn_norm.weight": torch.ones(HIDDEN),
        "ffn_norm.weight": torch.ones(HIDDEN),
        "ffn.gate.weight": _matrix(EXPERTS, HIDDEN),
        "ffn.gate.bias": torch.zeros(EXPERTS),
    }
    for number in range(EXPERTS):
        weights |= _under(f"ffn.experts.{number}", _expert())
    return weights


def _save(directory, config, weights):
    ends = {
        "embed.weight": torch.randn(VOCABULARY, HIDDEN),
        "norm.weight": torch.ones(HIDDEN),
        "head.weight": 2 * _matrix(VOCABULARY, HIDDEN),
    }
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights | ends, directory / "model.safetensors")


def write_v4(directory):
    weights = _mixer("hc_head", STREAMS, 1)
    for number, ratio in enumerate(V4["compress_ratios"][:-1]):
        compression = _v4_compressor(HEAD, ratio)
        if ratio == 4:
            compression |= _under("indexer", _indexer() | _v4_compressor(INDEX_HEAD, ratio))
        weights |= _under(f"layers.{number}", _layer(compression))
    draft = {
        **{f"{name}.weight": torch.ones(HIDDEN) for name in ("enorm", "hnorm", "norm")},
        **{f"{name}.weight": _matrix(HIDDEN, HIDDEN) for name in ("e_proj", "h_proj")},
        **_mixer("hc_head", STREAMS, 1),
        **_layer({}),
    }
    _save(directory, V4, weights | _under("mtp.0", draft))


def write_v41(directory):
    weights = {f"image_{name}": torch.zeros(HIDDEN) for name in ("start", "end", "newline")}
    for number, ratio in enumerate(V41["compress_ratios"]):
        compression = {}
        if number in V41["kv_source_layer_ids"]:
            keys = {"wk.weight": _matrix(INDEX_HEAD, HEAD), "k_norm.weight": torch.ones(INDEX_HEAD)}
            compression |= _under("compressor", _compressor(HEAD, HEAD, has_gate=ratio > 1))
            compression |= _under("indexer", _indexer() | keys)
        weights |= _under(f"layers.{number}", _layer(compression))
    config = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41"}
    _save(directory, config | {"text_config": V41}, weights)


_LLM_ARGS = {
    "kv_cache_dtype": "fp8",
    "tokenizer_mode": "hf",
    "max_model_len": 2304,
    # A step takes a block of V4's states for every four tokens.
    "max_num_batched_tokens": 288,
    "kv_cache_memory_bytes": 64 << 20,
}
KINDS = {
    "deepseek v4": Flagship(write_v4, _LLM_ARGS | {"block_size": 256}),
    "deepseek v4.1": Flagship(
        write_v41, _LLM_ARGS | {"block_size": 128, "language_model_only": True}
    ),
}
