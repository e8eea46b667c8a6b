"""Kimi K2.5: DeepSeek V3's layers behind MoonViT, whose images vLLM knows as `vision_chunk`s."""

import json

import safetensors.torch
import torch

from tests.cpu_engines.flagships import Flagship
from tests.cpu_engines.media import MEDIA_ARGS, TEXT_SIZES, tokenizer_with
from tests.cpu_engines.models import make_model

HIDDEN, PATCH, GRID = 64, 4, 8

_VISION = {
    "patch_size": PATCH,
    "init_pos_emb_height": GRID,
    "init_pos_emb_width": GRID,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
}
_PROCESSING = {
    "patch_size": PATCH,
    "merge_kernel_size": 2,
    "temporal_merge_kernel_size": 4,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "in_patch_limit": 256,
    "in_patch_limit_each_frame": 256,
    "in_patch_limit_video": None,
    "patch_limit_on_one_side": 16,
    "fixed_output_tokens": None,
}


def _tower():
    block = "vision_tower.encoder.blocks.0"
    norms = f"{block}.norm0", f"{block}.norm1", "vision_tower.encoder.final_layernorm"
    shapes = {
        "vision_tower.patch_embed.proj": (HIDDEN, 3, PATCH, PATCH),
        f"{block}.wqkv": (3 * HIDDEN, HIDDEN),
        **{f"{block}.{name}": (HIDDEN, HIDDEN) for name in ("wo", "mlp.fc0", "mlp.fc1")},
        **dict.fromkeys((*norms, "mm_projector.pre_norm"), (HIDDEN,)),
        "mm_projector.proj.0": (4 * HIDDEN, 4 * HIDDEN),
        "mm_projector.proj.2": (HIDDEN, 4 * HIDDEN),
    }
    weights = {"vision_tower.patch_embed.pos_emb.weight": 0.2 * torch.randn(GRID, GRID, HIDDEN)}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = 0.2 * torch.randn(shape)
        weights[f"{name}.bias"] = torch.zeros(shape[0])
    return weights


def _write(directory):
    make_model(directory, "mla", vocab_size=TEXT_SIZES["vocab_size"])
    tokenizer = tokenizer_with(image_token="<|media_pad|>")
    tokenizer.save_pretrained(directory)
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "text_config": json.loads((directory / "config.json").read_text()),
        "vision_config": _VISION,
        "media_placeholder_token_id": tokenizer.image_token_id,
        "use_unified_vision_chunk": True,
        "tie_word_embeddings": False,
    }
    (directory / "config.json").write_text(json.dumps(config))
    processing = {"media_proc_cfg": _PROCESSING}
    (directory / "preprocessor_config.json").write_text(json.dumps(processing))
    file = directory / "model.safetensors"
    text = {f"language_model.{n}": w for n, w in safetensors.torch.load(file.read_bytes()).items()}
    safetensors.torch.save_file(text | _tower(), file)


KINDS = {"kimi k2.5": Flagship(_write, MEDIA_ARGS)}
