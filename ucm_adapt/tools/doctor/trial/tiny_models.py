"""Tiny random models, written as published checkpoints are. It needs torch and safetensors.

Heads have the sizes of the real models, for which a GPU's kernels are built. The weights are
scaled so that an answer depends on the whole prompt: wrong KV anywhere moves it by far more than
rounding does.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file  # type: ignore[import-not-found]

_VOCABULARY = 256
_WIDTH = 256
_MLP_WIDTH = 512
_HEADS = 4
_STATE_HEAD = 128
_KEY_HEADS = 2
_VALUE_HEADS = 4
_LOGIT_SPREAD = 2.0

_Shapes = dict[str, tuple[int, ...]]


def write(kind: str, directory: Path) -> Iterator[Path]:
    """For a child process. `kind` is "plain", "gated-delta" or "short-convolution"."""
    config, shapes = _KINDS[kind]()
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (_VOCABULARY, _WIDTH)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: _weight(name, shape, kind, generator).to(torch.bfloat16)
        for name, shape in shapes.items()
    }
    directory.mkdir()
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    words = {f"t{token}": token for token in range(_VOCABULARY)}
    files = {
        "config.json": config,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "t0"},
        },
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    yield directory


def _weight(name: str, shape: tuple[int, ...], kind: str, generator: Any) -> torch.Tensor:
    noise = torch.randn(shape, generator=generator)
    if name.endswith("A_log"):
        return noise / 4 - 7  # a slow decay, so that a state remembers the prompt's first block
    if name.endswith("dt_bias"):
        return torch.zeros(shape)
    if "norm" in name:
        # Qwen3.5 stores a scale less one, but for the norm of its states.
        is_offset = kind == "gated-delta" and "linear_attn" not in name
        return torch.full(shape, 1.0 - is_offset)
    if "embed_tokens" in name:
        return noise
    if "lm_head" in name:
        gain = _LOGIT_SPREAD
    elif ".self_attn.v_proj" in name:
        gain = 8  # attention averages hundreds of values, which would leave little of them
    else:
        gain = 1
    return noise * gain * shape[-1] ** -0.5


def _plain() -> tuple[dict[str, object], _Shapes]:
    layer = _attention(128) | _qwen_layer()
    config = _config("Qwen3ForCausalLM", "qwen3", layers=2, head=128)
    return config, _stack([layer] * 2) | {"norm.weight": (_WIDTH,)}


def _gated_delta() -> tuple[dict[str, object], _Shapes]:
    keys, values = _KEY_HEADS * _STATE_HEAD, _VALUE_HEADS * _STATE_HEAD
    recurrent: _Shapes = {
        "linear_attn.in_proj_qkv.weight": (2 * keys + values, _WIDTH),
        "linear_attn.in_proj_z.weight": (values, _WIDTH),
        "linear_attn.in_proj_a.weight": (_VALUE_HEADS, _WIDTH),
        "linear_attn.in_proj_b.weight": (_VALUE_HEADS, _WIDTH),
        "linear_attn.conv1d.weight": (2 * keys + values, 1, 4),
        "linear_attn.A_log": (_VALUE_HEADS,),
        "linear_attn.dt_bias": (_VALUE_HEADS,),
        "linear_attn.norm.weight": (_STATE_HEAD,),
        "linear_attn.out_proj.weight": (_WIDTH, values),
    }
    # A state has to fit in the page of 128 tokens, or vLLM would make its blocks longer.
    attention = _attention(256) | {"self_attn.q_proj.weight": (2 * _HEADS * 256, _WIDTH)}
    config = _config("Qwen3_5ForCausalLM", "qwen3_5_text", layers=2, head=256) | {
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "attn_output_gate": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": _STATE_HEAD,
        "linear_value_head_dim": _STATE_HEAD,
        "linear_num_key_heads": _KEY_HEADS,
        "linear_num_value_heads": _VALUE_HEADS,
        "mamba_ssm_dtype": "float32",
    }
    layers = [recurrent | _qwen_layer(), attention | _qwen_layer()]
    return config, _stack(layers) | {"norm.weight": (_WIDTH,)}


def _short_convolution() -> tuple[dict[str, object], _Shapes]:
    head = _WIDTH // _HEADS
    rest: _Shapes = {
        "operator_norm.weight": (_WIDTH,),
        "ffn_norm.weight": (_WIDTH,),
        "feed_forward.w1.weight": (_MLP_WIDTH, _WIDTH),
        "feed_forward.w3.weight": (_MLP_WIDTH, _WIDTH),
        "feed_forward.w2.weight": (_WIDTH, _MLP_WIDTH),
    }
    convolution: _Shapes = {
        "conv.in_proj.weight": (3 * _WIDTH, _WIDTH),
        "conv.conv.weight": (_WIDTH, 1, 3),
        "conv.out_proj.weight": (_WIDTH, _WIDTH),
    }
    attention = _attention(head, output="out_proj", norm="layernorm")
    config = _config("Lfm2ForCausalLM", "lfm2", layers=2, head=head) | {
        "layer_types": ["conv", "full_attention"],
        "conv_L_cache": 3,
        "conv_bias": False,
        "conv_dim": _WIDTH,
        "block_dim": _WIDTH,
        "block_auto_adjust_ff_dim": False,
    }
    layers = [convolution | rest, attention | rest]
    return config, _stack(layers) | {"embedding_norm.weight": (_WIDTH,)}


def _config(architecture: str, model_type: str, layers: int, head: int) -> dict[str, object]:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": _VOCABULARY,
        "hidden_size": _WIDTH,
        "intermediate_size": _MLP_WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "head_dim": head,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    }


def _attention(head: int, output: str = "o_proj", norm: str = "norm") -> _Shapes:
    return {
        **{f"self_attn.{name}_proj.weight": (_HEADS * head, _WIDTH) for name in "qkv"},
        **{f"self_attn.{name}_{norm}.weight": (head,) for name in "qk"},
        f"self_attn.{output}.weight": (_WIDTH, _HEADS * head),
    }


def _qwen_layer() -> _Shapes:
    """All of a layer but what mixes its tokens."""
    return {
        "input_layernorm.weight": (_WIDTH,),
        "post_attention_layernorm.weight": (_WIDTH,),
        "mlp.gate_proj.weight": (_MLP_WIDTH, _WIDTH),
        "mlp.up_proj.weight": (_MLP_WIDTH, _WIDTH),
        "mlp.down_proj.weight": (_WIDTH, _MLP_WIDTH),
    }


def _stack(layers: list[_Shapes]) -> _Shapes:
    return {
        f"layers.{index}.{name}": shape
        for index, layer in enumerate(layers)
        for name, shape in layer.items()
    }


_KINDS = {"plain": _plain, "gated-delta": _gated_delta, "short-convolution": _short_convolution}
