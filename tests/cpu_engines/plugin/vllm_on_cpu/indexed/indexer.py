"""The indexer's operator, which caches the new tokens' keys and chooses each token's top k."""

from itertools import pairwise

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.v1.attention.backends.mla import indexer

from vllm_on_cpu import attention
from vllm_on_cpu.indexed import pages


def requests_of(metadata):
    """Yields each request's slice of the step's tokens, its block table and its length."""
    for row, (start, stop) in enumerate(pairwise(metadata.query_start_loc.tolist())):
        if start < stop:
            yield slice(start, stop), metadata.block_table[row], int(metadata.seq_lens[row])


def choose_tokens(layer_name, cache, queries, new_keys, weights, chosen):
    """Fills `chosen` with the positions that each token attends to, and -1 where it has too few.

    `new_keys` is None if a fused kernel has cached them already.
    """
    step = get_forward_context().attn_metadata
    if step is None:  # vLLM passes no metadata in a profiling run.
        return chosen
    if new_keys is not None:
        pages.write_index_keys(cache, step[layer_name].slot_mapping, new_keys)
    for tokens, block_table, length in requests_of(step[layer_name]):
        keys = pages.read_index_keys(cache, block_table, length)
        by_head = (queries[tokens].float() @ keys.T).relu()
        scores = (by_head * weights[tokens, :, None]).sum(1)
        own = torch.arange(length - len(scores), length)[:, None]
        scores.masked_fill_(torch.arange(length) > own, -torch.inf)
        best = scores.argsort(descending=True, stable=True)[:, : chosen.shape[1]]
        chosen[tokens] = -1
        chosen[tokens, : best.shape[1]] = best.masked_fill(best > own, -1)
    return chosen


def quantize_groups(values, group_size, **layout):
    assert group_size == pages.TILE
    return pages.quantize(values)


class SparseAttnIndexer(sparse_attn_indexer.SparseAttnIndexer):
    """vLLM's operator, with torch in place of DeepGEMM."""

    def forward_native(self, hidden_states, queries, keys, weights):
        cache, chosen = self.k_cache, self.topk_indices_buffer
        return choose_tokens(cache.prefix, cache.kv_cache, queries, keys, weights, chosen)


class IndexerBackend(indexer.DeepseekV32IndexerBackend):
    """Has the real backend's name, block size and layout, but metadata that needs no GPU."""

    @staticmethod
    def get_builder_cls():
        return attention.Builder


def install(model):
    """Replaces the names under which a model's module has imported the indexer's parts."""
    model.SparseAttnIndexer = SparseAttnIndexer
    model.DeepseekV32IndexerBackend = IndexerBackend
    model.per_token_group_quant_fp8 = quantize_groups
