"""Provides a real model and its real KV. Its imports take seconds, so they are made on use."""

from __future__ import annotations

from pathlib import Path

from ucm_adapt.tools.bench.workload import BenchError

BLOCK_TOKENS = 32

# The text never changes, so that runs can be compared.
_TEXT = Path(__file__).parents[1] / "LICENSE"


def download() -> str:
    """Returns the directory of the demo's model, which is downloaded on first use."""
    from huggingface_hub import snapshot_download

    from tests.cpu_engines.demo import MODEL

    return str(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def bf16_kv_blocks(tokens: int) -> tuple[list[bytes], int]:
    """Returns the KV of `tokens` tokens as blocks, and the size in bytes of a block's part.

    A block has one part for each layer, in FlashAttention's layout.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    directory = download()
    text = " ".join(_TEXT.read_text().split())
    ids = AutoTokenizer.from_pretrained(directory)(text, return_tensors="pt").input_ids[:, :tokens]
    if ids.shape[1] < BLOCK_TOKENS:
        raise BenchError(f"{tokens} tokens are less than one block of {BLOCK_TOKENS}")
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16)
    with torch.inference_mode():
        cache = model.model(ids, use_cache=True).past_key_values
    # The dimensions are layers, heads, tokens, and channels, with K's channels before V's.
    kv = torch.cat([torch.cat([layer.keys, layer.values], dim=-1) for layer in cache.layers])
    blocks = [
        block.contiguous().view(torch.uint8).numpy().tobytes()
        for block in kv.split(BLOCK_TOKENS, dim=2)[: ids.shape[1] // BLOCK_TOKENS]
    ]
    return blocks, len(blocks[0]) // len(kv)
