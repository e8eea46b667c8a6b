"""Puts the differences between two namespaces in a user's words, with the most telling first."""

from __future__ import annotations

import re
from typing import NamedTuple

TENSOR_PARALLEL, PIPELINE_PARALLEL = "tensor_parallel_size", "pipeline_parallel_size"
# Mappings that a namespace leaves out when they are empty, and whose entries each have a name.
LEFT_OUT_IF_EMPTY = ("settings", "derived_model_config")


class _Name(NamedTuple):
    fields: str  # a pattern, in which # stands for any index
    vllm: str
    sglang: str | None = None  # if it is not the same


_FLAG = r"--\1"  # which has hyphens for the setting's underscores
# What a user chose comes before what follows from it. `\1` is the pattern's first group.
_NAMES = (
    _Name("private", "the random id of a server that stopped sharing"),
    _Name("engine", "the engine"),
    _Name(r"model_config\.(architectures|model_type)(?:#)?", r"\1 in the model's configuration"),
    _Name("cache_namespace", "cache_namespace"),
    _Name(TENSOR_PARALLEL, "--tensor-parallel-size", "--tp-size"),
    _Name(PIPELINE_PARALLEL, "--pipeline-parallel-size", "--pp-size"),
    _Name(r"len\(ranks\)", "--tensor-parallel-size times --pipeline-parallel-size", "--tp-size"),
    _Name("attention_ranks", "--tp-size over --dp-size (with --enable-dp-attention)"),
    _Name("dtype", "--dtype"),
    _Name(r"quantization(?:\[0\])?", "--quantization"),
    _Name(r"quantization\[1\](.*)", r"--quantization-config\1"),
    _Name(r"(?:ranks#\.)?kv_cache_dtype", "--kv-cache-dtype"),
    _Name("block_tokens", "--block-size", "--page-size"),
    _Name(r"ranks#\.attention_backends.*", "--attention-backend"),
    _Name(r"ranks#\.kv_layout\.\w+\.layout", "--hicache-mem-layout"),
    _Name("max_model_len", "--max-model-len", "--context-length"),
    _Name("max_model_len_is_fitted", "--max-model-len auto"),
    _Name(
        r"ranks#\.attn_temperature_tuning",
        "attn_temperature_tuning, from --max-model-len or the generation configuration,",
    ),
    _Name(r"settings\.AttentionConfig\.(.+)", r"--attention-config.\1"),
    _Name(r"settings\.([A-Z0-9_]+)", r"the variable \1"),
    _Name(r"settings\.(?:[A-Z]\w+\.)?(.+)", _FLAG),
    _Name("sliding_window", "the sliding window (--disable-sliding-window)"),
    _Name("draft", "--speculative-config"),
    _Name(r"draft\[0\]", "method in --speculative-config"),
    _Name(r"draft\[1\]", "num_speculative_tokens in --speculative-config"),
    _Name(r"draft\[2\]\.(.+)", r"\1 in the draft model's configuration"),
    _Name("enable_kv_nz", "enable_kv_nz in --additional-config"),
    _Name(
        r"model_config\.(.+)",
        r"\1 in config.json or --hf-overrides",
        r"\1 in config.json or --json-model-override-args",
    ),
    _Name(r"ranks#\.derived_model_config\.(.+)", r"\1, as the model works it out,"),
    _Name(r"ranks#\.rescales_positions", "our mark on a model with dynamic RoPE"),
    _Name(r"ranks#\.weights", "the fingerprint of the weights"),
    _Name(r"ranks#\.draft_weights.*", "the fingerprint of the draft model's weights"),
    _Name(r"ranks#\.cache_groups.*", "the grouping of layers (--disable-hybrid-kv-cache-manager)"),
    _Name(r"ranks#\.kv_layout(?:#)?", "the KV layout"),
    _Name(r"ranks#\.kv_layout\.(.+)", r"\1 in the KV layout"),
)
_PATTERNS = [re.compile(name.fields.replace("#", r"\[\d+\]"), re.DOTALL) for name in _NAMES]
_LENGTH = re.compile(r"len\((.+)\)", re.DOTALL)


def importance(field: str) -> int:
    """Lower for a field that tells more."""
    found = _find(field) or _find(_counted(field) or "")
    return found[0] if found else len(_NAMES)


def name_of(field: str, engine: object) -> str:
    """`engine` is the namespace's field of that name. A flag means nothing without its engine."""
    product = str(engine).partition(" ")[0]
    if product not in ("vllm", "sglang") and field != "len(ranks)":
        return field
    if found := _find(field):
        name = _NAMES[found[0]]
        if name.vllm is _FLAG:
            setting, dot, inner = found[1][1].partition(".")
            return f"--{setting.replace('_', '-')}{dot}{inner}"
        return found[1].expand((product == "sglang" and name.sglang) or name.vllm)
    if counted := _counted(field):
        return f"the number of entries in {name_of(counted, engine)}"
    return field


def _find(field: str) -> tuple[int, re.Match[str]] | None:
    matches = enumerate(pattern.fullmatch(field) for pattern in _PATTERNS)
    return next(((index, found) for index, found in matches if found), None)


def _counted(field: str) -> str | None:
    found = _LENGTH.fullmatch(field)
    return found[1] if found and not found[1].startswith("len(") else None
