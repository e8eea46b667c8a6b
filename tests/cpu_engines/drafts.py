"""Settings for speculative decoding, as values for vLLM's `speculative_config`."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
_MARKOV_RANK = 8


def make_draft(directory, model):
    """Write a random EAGLE head. It has one attention layer, and therefore KV of its own."""
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], num_hidden_layers=1, **_sizes_of(model)
    )
    torch.manual_seed(1)
    weights = transformers.LlamaModel(config).layers.state_dict(prefix="layers.")
    del weights["layers.0.input_layernorm.weight"]  # EAGLE's first layer has no input norm.
    weights["fc.weight"] = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
    return _save(directory, config, weights, "eagle")


def make_parallel_draft(directory, model, method, window=None, seed=1):
    """Write a random DFlash or DSpark draft, which drafts all of a step's tokens in one pass.

    Its layers attend both ways. With a `window`, the first of them slides, and is causal.
    """
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": window}
    config = transformers.Qwen3Config(
        architectures=[{"dflash": "DFlashDraftModel", "dspark": "Qwen3DSparkModel"}[method]],
        num_hidden_layers=2,
        dflash_config={"mask_token_id": 0, "target_layer_ids": [0, 1]},
        **(layers | {"use_sliding_window": True} if window else {}),
        **({"markov_rank": _MARKOV_RANK} if method == "dspark" else {}),
        **_sizes_of(model),
    )
    torch.manual_seed(seed)
    weights = transformers.Qwen3Model(config).state_dict()
    del weights["embed_tokens.weight"]  # The draft shares the target's, and its head.
    weights["fc.weight"] = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
    weights["hidden_norm.weight"] = torch.ones(config.hidden_size)
    if method == "dspark":
        weights |= _markov_head(config)
    return _save(directory, config, weights, method)


def make_latent_draft(directory, model):
    """Write a random DSpark draft with MLA, as Kimi K3 has."""
    target = json.loads(Path(model, "config.json").read_text())
    shared = (
        *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
        *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    )
    heads, hidden = target["num_attention_heads"], target["hidden_size"]
    config = transformers.DeepseekV3Config(
        architectures=["K3DSparkModel"],
        num_hidden_layers=2,
        first_k_dense_replace=2,
        n_routed_experts=0,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=32,
        initializer_range=0.2,
        target_hidden_size=hidden,
        target_layer_ids=[0, 1],
        num_target_layers=2,
        markov_rank=_MARKOV_RANK,
        mask_token_id=0,
        **{name: target[name] for name in shared},
    )
    torch.manual_seed(1)
    weights = transformers.DeepseekV3Model(config).layers.state_dict(prefix="layers.")
    weights["context_proj.weight"] = 0.1 * torch.randn(hidden, 2 * hidden)
    weights |= {f"{name}_norm.weight": torch.ones(hidden) for name in ("context", "final")}
    speculation = _save(directory, config, weights | _markov_head(config), "dspark")
    # transformers saves the type of its own class, and has none for this draft.
    typed = config.to_diff_dict() | {"model_type": "k3_dspark"}
    Path(directory, "config.json").write_text(json.dumps(typed))
    return speculation


def add_mtp_layer(directory, model):
    """Copy a DeepSeek V3 model, and add an MTP layer after its last. Return the copy."""
    shutil.copytree(model, directory)
    config = transformers.AutoConfig.from_pretrained(model)
    weights, hidden = load_file(Path(model, "model.safetensors")), config.hidden_size
    torch.manual_seed(1)
    layer = {
        **{n.partition(".0.")[2]: w.clone() for n, w in weights.items() if ".layers.0." in n},
        **{f"{name}.weight": torch.ones(hidden) for name in ("enorm", "hnorm", "shared_head.norm")},
        "eh_proj.weight": 0.1 * torch.randn(hidden, 2 * hidden),
        "embed_tokens.weight": weights["model.embed_tokens.weight"].clone(),
        "shared_head.head.weight": weights["lm_head.weight"].clone(),
    }
    weights |= {f"model.layers.{config.num_hidden_layers}.{n}": w for n, w in layer.items()}
    config.num_nextn_predict_layers = 1
    config.first_k_dense_replace += 1
    config.save_pretrained(directory)
    save_file(weights, Path(directory, "model.safetensors"), {"format": "pt"})
    return directory


def _markov_head(config):
    shape = config.vocab_size, _MARKOV_RANK
    return {f"markov_head.markov_w{number}.weight": torch.randn(shape) for number in (1, 2)}


def _sizes_of(model):
    target = transformers.AutoConfig.from_pretrained(model)
    shared = (
        *("vocab_size", "hidden_size", "intermediate_size", "head_dim", "initializer_range"),
        *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    )
    return {name: getattr(target, name) for name in shared}


def _save(directory, config, weights, method):
    config.save_pretrained(directory)
    save_file(weights, Path(directory, "model.safetensors"), {"format": "pt"})
    return {"method": method, "model": str(directory), "num_speculative_tokens": 2}
