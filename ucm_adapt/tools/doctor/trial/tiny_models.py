"""Writes tiny random models in the format of published checkpoints.

Only a child process imports this module, since it needs torch and safetensors.

The attention heads have the sizes of the real models' heads, because a GPU's kernels are built for
those sizes. The weights are scaled so that an answer depends on the whole prompt: wrong KV at any
position changes the answer by far more than rounding does.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file  # type: ignore[import-not-found]

_VOCAB_SIZE = 256
_HIDDEN_SIZE = 256
_INTERMEDIATE_SIZE = 512
_HEADS = 4
_STATE_HEAD_DIM = 128
_KEY_HEADS = 2
_VALUE_HEADS = 4
_LOGIT_SPREAD = 2.0

_Shapes = dict[str, tuple[int, ...]]


def write(kind: str, directory: Path) -> Iterator[Path]:
    """Writes a model of the `kind` "plain", "gated-delta" or "short-convolution".

    This is a generator only because `child.results` runs generators.
    """
    config, shapes = _KINDS[kind]()
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (_VOCAB_SIZE, _HIDDEN_SIZE)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: _weight(name, shape, kind, generator).to(torch.bfloat16)
        for name, shape in shapes.items()
    }
    if config["tie_word_embeddings"]:
        # One matrix serves as both, so it gets the small weights of `lm_head`. With the larger
        # weights of `embed_tokens`, the model would always repeat its last token, whatever its KV.
        weights["model.embed_tokens.weight"] = weights.pop("lm_head.weight")
    directory.mkdir()
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    words = {f"t{token}": token for token in range(_VOCAB_SIZE)}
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
        # The decay is slow, so that the state still depends on the prompt's first block.
        return noise / 4 - 7
    if name.endswith("dt_bias"):
        return torch.zeros(shape)
    if "norm" in name:
        # Qwen3.5 stores a norm's scale minus one, except in its linear attention layers.
        is_offset = kind == "gated-delta" and "linear_attn" not in name
        return torch.full(shape, 1.0 - is_offset)
    if "embed_tokens" in name:
        return noise
    if "lm_head" in name:
        gain = _LOGIT_SPREAD
    elif ".self_attn.v_proj" in name:
        # Attention averages hundreds of random values, which would otherwise nearly cancel.
        gain = 8
    else:
        gain = 1
    return noise * gain * shape[-1] ** -0.5


def _plain() -> tuple[dict[str, object], _Shapes]:
    """Returns the configuration and the weights' shapes of a Qwen3 with full attention only."""
    layer = _attention(128) | _qwen_layer()
    config = _config("Qwen3ForCausalLM", "qwen3", layers=2, head_dim=128)
    return config, _stack([layer] * 2) | {"norm.weight": (_HIDDEN_SIZE,)}


def _gated_delta() -> tuple[dict[str, object], _Shapes]:
    """Returns the configuration and shapes of a Qwen3.5: a gated-delta and an attention layer."""
    keys, values = _KEY_HEADS * _STATE_HEAD_DIM, _VALUE_HEADS * _STATE_HEAD_DIM
    recurrent: _Shapes = {
        "linear_attn.in_proj_qkv.weight": (2 * keys + values, _HIDDEN_SIZE),
        "linear_attn.in_proj_z.weight": (values, _HIDDEN_SIZE),
        "linear_attn.in_proj_a.weight": (_VALUE_HEADS, _HIDDEN_SIZE),
        "linear_attn.in_proj_b.weight": (_VALUE_HEADS, _HIDDEN_SIZE),
        "linear_attn.conv1d.weight": (2 * keys + values, 1, 4),
        "linear_attn.A_log": (_VALUE_HEADS,),
        "linear_attn.dt_bias": (_VALUE_HEADS,),
        "linear_attn.norm.weight": (_STATE_HEAD_DIM,),
        "linear_attn.out_proj.weight": (_HIDDEN_SIZE, values),
    }
    # The heads are wide so that a recurrent state fits in the attention page of 128 tokens.
    # Otherwise vLLM would raise the block size.
    attention = _attention(256) | {"self_attn.q_proj.weight": (2 * _HEADS * 256, _HIDDEN_SIZE)}
    config = _config("Qwen3_5ForCausalLM", "qwen3_5_text", layers=2, head_dim=256) | {
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "attn_output_gate": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": _STATE_HEAD_DIM,
        "linear_value_head_dim": _STATE_HEAD_DIM,
        "linear_num_key_heads": _KEY_HEADS,
        "linear_num_value_heads": _VALUE_HEADS,
        "mamba_ssm_dtype": "float32",
    }
    layers = [recurrent | _qwen_layer(), attention | _qwen_layer()]
    return config, _stack(layers) | {"norm.weight": (_HIDDEN_SIZE,)}


def _short_convolution() -> tuple[dict[str, object], _Shapes]:
    """Returns the configuration and shapes of an LFM2: a convolution and an attention layer."""
    head_dim = _HIDDEN_SIZE // _HEADS
    norms_and_mlp: _Shapes = {
        "operator_norm.weight": (_HIDDEN_SIZE,),
        "ffn_norm.weight": (_HIDDEN_SIZE,),
        "feed_forward.w1.weight": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "feed_forward.w3.weight": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "feed_forward.w2.weight": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
    }
    convolution: _Shapes = {
        "conv.in_proj.weight": (3 * _HIDDEN_SIZE, _HIDDEN_SIZE),
        "conv.conv.weight": (_HIDDEN_SIZE, 1, 3),
        "conv.out_proj.weight": (_HIDDEN_SIZE, _HIDDEN_SIZE),
    }
    attention = _attention(head_dim, output="out_proj", norm="layernorm")
    config = _config("Lfm2ForCausalLM", "lfm2", layers=2, head_dim=head_dim) | {
        "layer_types": ["conv", "full_attention"],
        "conv_L_cache": 3,
        "conv_bias": False,
        "conv_dim": _HIDDEN_SIZE,
        "block_dim": _HIDDEN_SIZE,
        "block_auto_adjust_ff_dim": False,
        "tie_word_embeddings": True,  # vLLM ties LFM2's embeddings even if this is false
    }
    layers = [convolution | norms_and_mlp, attention | norms_and_mlp]
    return config, _stack(layers) | {"embedding_norm.weight": (_HIDDEN_SIZE,)}


def _config(architecture: str, model_type: str, layers: int, head_dim: int) -> dict[str, object]:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": _VOCAB_SIZE,
        "hidden_size": _HIDDEN_SIZE,
        "intermediate_size": _INTERMEDIATE_SIZE,
        "num_hidden_layers": layers,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "head_dim": head_dim,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    }


def _attention(head_dim: int, output: str = "o_proj", norm: str = "norm") -> _Shapes:
    return {
        **{f"self_attn.{name}_proj.weight": (_HEADS * head_dim, _HIDDEN_SIZE) for name in "qkv"},
        **{f"self_attn.{name}_{norm}.weight": (head_dim,) for name in "qk"},
        f"self_attn.{output}.weight": (_HIDDEN_SIZE, _HEADS * head_dim),
    }


def _qwen_layer() -> _Shapes:
    """Returns the shapes of a Qwen layer's norms and MLP, which is all but its attention."""
    return {
        "input_layernorm.weight": (_HIDDEN_SIZE,),
        "post_attention_layernorm.weight": (_HIDDEN_SIZE,),
        "mlp.gate_proj.weight": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "mlp.up_proj.weight": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "mlp.down_proj.weight": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
    }


def _stack(layers: list[_Shapes]) -> _Shapes:
    return {
        f"layers.{index}.{name}": shape
        for index, layer in enumerate(layers)
        for name, shape in layer.items()
    }


_KINDS = {"plain": _plain, "gated-delta": _gated_delta, "short-convolution": _short_convolution}
