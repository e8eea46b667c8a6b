"""Labels the fields of a namespace with the flags and settings that a user knows.

For example, the field `block_tokens` is shown as `--block-size` under vLLM, and as `--page-size`
under SGLang.
"""

from __future__ import annotations

import re
from typing import NamedTuple

TENSOR_PARALLEL, PIPELINE_PARALLEL = "tensor_parallel_size", "pipeline_parallel_size"
# A namespace omits these mappings when they are empty. A comparison treats a missing one as empty,
# so that it reports the entry that differs and not the whole mapping.
OMITTED_IF_EMPTY = ("settings", "derived_model_config")


class _Label(NamedTuple):
    """The label of the fields that match a pattern."""

    fields: str  # A regular expression, in which "#" stands for any index, such as "[3]".
    vllm: str  # A template for `re.Match.expand`.
    sglang: str | None = None  # The template under SGLang, if it differs.


# The label of a setting whose flag is its own name, with hyphens in place of underscores.
_FLAG = r"--\1"
# The first match wins, and differences are listed in this order. So a user's choice, such as
# --dtype, comes before what follows from it, such as the KV layout.
_LABELS = (
    _Label("private", "the random id of a server that stopped sharing"),
    _Label("engine", "the engine"),
    _Label(r"model_config\.(architectures|model_type)(?:#)?", r"\1 in the model's configuration"),
    _Label("cache_namespace", "cache_namespace"),
    _Label(TENSOR_PARALLEL, "--tensor-parallel-size", "--tp-size"),
    _Label(PIPELINE_PARALLEL, "--pipeline-parallel-size", "--pp-size"),
    _Label("pipeline_stages", "--pp-size"),
    _Label("context_ranks", "--attn-cp-size"),
    _Label("decode_context_ranks", "--dcp-size"),
    _Label(r"ranks#\.((?:decode|prefill)_context_parallel_size|cp_kv_cache_\w+)", _FLAG),
    _Label(r"len\(ranks\)", "--tensor-parallel-size times --pipeline-parallel-size", "--tp-size"),
    _Label("attention_ranks", "--tp-size over --dp-size (with --enable-dp-attention)"),
    _Label("dtype", "--dtype"),
    _Label(r"quantization(?:\[0\])?", "--quantization"),
    _Label(r"quantization\[1\](.*)", r"--quantization-config\1"),
    _Label(r"(?:ranks#\.)?kv_cache_dtype", "--kv-cache-dtype"),
    _Label(r"ranks#\.(?:packed_kv|indexer)\.(?:compute_capability|fp8_dtype)", "the kind of GPU"),
    _Label(r"ranks#\.sparse_attention\.device", "the kind of GPU"),
    _Label(r"ranks#\.sparse_attention\.variables\.(.+)", r"the variable \1"),
    _Label(r"ranks#\.speculative_algorithm", "--speculative-algorithm"),
    _Label(r"ranks#\.drafts.*", "the draft model"),
    _Label(r"ranks#\.fp8_dtype", "the kind of GPU"),
    _Label(r"ranks#\.packed_kv.*", "--kv-cache-dtype"),
    _Label(r"ranks#\.unstored_layers.*", "the layers that vLLM rebuilds after a hit"),
    _Label("block_tokens", "--block-size", "--page-size"),
    _Label("chunk_tokens", "chunk_tokens, in whole blocks,"),
    _Label(r"ranks#\.attention_backends.*", "--attention-backend"),
    _Label(r"ranks#\.kv_layout\.\w+\.layout", "--hicache-mem-layout"),
    _Label("max_model_len", "--max-model-len", "--context-length"),
    _Label("max_model_len_is_fitted", "--max-model-len auto"),
    _Label(
        r"ranks#\.attn_temperature_tuning",
        "attn_temperature_tuning, from --max-model-len or the generation configuration,",
    ),
    _Label(r"settings\.AttentionConfig\.(.+)", r"--attention-config.\1"),
    _Label(r"settings\.([A-Z0-9_]+)", r"the variable \1"),
    _Label(r"settings\.(?:[A-Z]\w+\.)?(.+)", _FLAG),
    _Label("sliding_window", "the sliding window (--disable-sliding-window)"),
    _Label("draft", "--speculative-config"),
    _Label(r"draft\[0\]", "method in --speculative-config"),
    _Label(r"draft\[1\]", "num_speculative_tokens in --speculative-config"),
    _Label(r"draft\[2\]\.(.+)", r"\1 in the draft model's configuration"),
    _Label("enable_kv_nz", "enable_kv_nz in --additional-config"),
    _Label(
        r"model_config\.(.+)",
        r"\1 in config.json or --hf-overrides",
        r"\1 in config.json or --json-model-override-args",
    ),
    _Label(r"ranks#\.derived_model_config\.(.+)", r"\1, as the model works it out,"),
    _Label(r"ranks#\.rescales_positions", "our mark on a model with dynamic RoPE"),
    _Label(r"ranks#\.weights", "the fingerprint of the weights"),
    _Label(r"ranks#\.draft_weights.*", "the fingerprint of the draft model's weights"),
    _Label(r"ranks#\.cache_groups.*", "the grouping of layers (--disable-hybrid-kv-cache-manager)"),
    _Label(r"ranks#\.kv_layout(?:#)?", "the KV layout"),
    _Label(r"ranks#\.kv_layout\.(.+)", r"\1 in the KV layout"),
)
_PATTERNS = [re.compile(label.fields.replace("#", r"\[\d+\]"), re.DOTALL) for label in _LABELS]
_LENGTH = re.compile(r"len\((.+)\)", re.DOTALL)


def sort_key(field: str) -> int:
    """The field's place in a list of differences. A field without a label comes last."""
    found = _find(field) or _find(_inside_len(field) or "")
    return found[0] if found else len(_LABELS)


def label_of(field: str, engine: object) -> str:
    """The field's label, or the field itself if it has none.

    `engine` is the namespace's field of that name. A flag belongs to an engine, so an unknown
    engine's fields keep their own names.
    """
    product = str(engine).partition(" ")[0]
    if product not in ("vllm", "sglang") and field != "len(ranks)":
        return field
    if found := _find(field):
        index, match = found
        label = _LABELS[index]
        if label.vllm is _FLAG:
            setting, dot, inner = match[1].partition(".")
            return f"--{setting.replace('_', '-')}{dot}{inner}"
        if product == "sglang" and label.sglang:
            return match.expand(label.sglang)
        return match.expand(label.vllm)
    if list_field := _inside_len(field):
        return f"the number of entries in {label_of(list_field, engine)}"
    return field


def _find(field: str) -> tuple[int, re.Match[str]] | None:
    """The index of the first label whose pattern matches the field, and the match."""
    for index, pattern in enumerate(_PATTERNS):
        if match := pattern.fullmatch(field):
            return index, match
    return None


def _inside_len(field: str) -> str | None:
    """Return "draft" for "len(draft)", and None for a field that is not a list's length."""
    match = _LENGTH.fullmatch(field)
    return match[1] if match and not match[1].startswith("len(") else None
