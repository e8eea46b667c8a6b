"""The kinds of test model with an indexer cache that the installed release can run."""

from vllm import ModelRegistry

_ARCHITECTURES = {
    "deepseek v3.2": "DeepseekV32ForCausalLM",
    "glm-5": "GlmMoeDsaForCausalLM",
    "minimax m3": "MiniMaxM3SparseForCausalLM",
    "mistral large 4": "MistralLarge4ForCausalLM",
}
INDEXED_KINDS = [
    kind for kind, name in _ARCHITECTURES.items() if name in ModelRegistry.get_supported_archs()
]
