"""Kimi K3.1's indexer, whose pages lie in one row with the MLA pages and the states of a block."""

import copy

import torch
import wrapt


def _score(indexer, hidden_states, queries, weights, new_keys):
    from vllm_on_cpu.indexed.indexer import choose_tokens

    cache, chosen = indexer.k_cache, indexer.topk_indices_buffer
    return choose_tokens(cache.prefix, cache.kv_cache, queries, new_keys, weights, chosen)


def _replace_kernels(module):
    module.KimiK3DSAIndexer.score = _score


def _replace_builder(module):
    from vllm_on_cpu import attention
    from vllm_on_cpu.indexed.indexer import requests_of

    class Builder(attention.Builder):
        """Takes the slots from the block table, since vLLM maps none for this cache."""

        def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
            metadata = copy.copy(super().build(common_prefix_len, common_attn_metadata))
            size, slots = self.kv_cache_spec.block_size, []
            for tokens, block_table, length in requests_of(metadata):
                positions = torch.arange(length - (tokens.stop - tokens.start), length)
                slots.append(block_table[positions // size] * size + positions % size)
            metadata.slot_mapping = torch.cat(slots)
            return metadata

    module.KimiK3IndexerBackend.get_builder_cls = staticmethod(lambda: Builder)


def register():
    wrapt.register_post_import_hook(_replace_kernels, "vllm.models.kimi_k3.nvidia.dsa")
    wrapt.register_post_import_hook(_replace_builder, "vllm.models.kimi_k3.common.dsa_cache")
