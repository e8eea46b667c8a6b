"""Multi-head latent attention in plain torch, on a GPU's layout: [blocks, tokens, latent]."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backend import MLAAttentionImpl

from vllm_on_cpu import attention


@dataclass
class Metadata(attention.Metadata):
    """Reports every token as a decode token, so that all tokens attend through the KV cache."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    decode: bool = True
    prefill: None = None
    shardq: None = None


class Builder(attention.Builder):
    """Builds the MLA `Metadata` of one step."""

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        paged = super().build(common_prefix_len, common_attn_metadata)
        tokens = common_attn_metadata.num_actual_tokens
        return Metadata(*vars(paged).values(), tokens, tokens, common_attn_metadata.num_reqs)


class LatentAttention(MLAAttentionImpl):
    """Causal attention in the latent space, computed one request at a time."""

    def __init__(self, *, scale, kv_lora_rank, **kwargs):
        self.scale, self.rank = scale, kv_lora_rank

    def do_kv_cache_update(self, latent, rotary, kv_cache, slot_mapping, *args, **kwargs):
        block_tokens = kv_cache.shape[1]
        real = slot_mapping >= 0
        slots = slot_mapping[real]
        rows = torch.cat([latent, rotary.flatten(1)], dim=-1)[: len(real)][real]
        kv_cache[slots // block_tokens, slots % block_tokens] = rows

    def forward_mha(self, *args, **kwargs):  # The oldest releases declare it abstract.
        raise NotImplementedError("the test backend treats every token as a decode")

    def forward_mqa(self, query, kv_cache, metadata, layer):
        query = torch.cat(query, dim=-1) if isinstance(query, tuple) else query
        output = query.new_zeros(*query.shape[:2], self.rank)
        for row, (start, stop) in enumerate(pairwise(metadata.query_start_loc.tolist())):
            length = int(metadata.seq_lens[row])
            blocks = metadata.block_table[row, : -(-length // kv_cache.shape[1])].long()
            context = kv_cache[blocks].flatten(0, 1)[:length]
            future = torch.arange(length - (stop - start), length)[:, None] < torch.arange(length)
            scores = (query[start:stop] @ context.T).masked_fill(future[:, None], -torch.inf)
            output[start:stop] = (scores * self.scale).softmax(-1) @ context[:, : self.rank]
        return output, None


class LatentBackend(attention.TorchBackend):
    """The attention backend that the test platform selects for a model with MLA."""

    @staticmethod
    def get_impl_cls():
        return LatentAttention

    @staticmethod
    def get_builder_cls():
        return Builder

    @classmethod
    def is_mla(cls):
        return True

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, *args, **kwargs):
        return num_blocks, block_size, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension=False):
        return (1, 0, 2, 3) if include_num_layers_dimension else (0, 1, 2)


def install():
    # vLLM's MLA layer always builds a prefill backend, which is never called here.
    mla_attention.get_mla_prefill_backend = lambda config: lambda **sizes: None
