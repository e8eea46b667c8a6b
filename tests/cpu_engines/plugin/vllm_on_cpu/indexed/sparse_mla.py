"""MLA over the tokens that an indexer has chosen, on the pages of FlashMLA's sparse backend."""

import torch
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend

from vllm_on_cpu import latent_attention
from vllm_on_cpu.indexed import pages
from vllm_on_cpu.indexed.indexer import requests_of


class SparseAttention(latent_attention.LatentAttention):
    """Attends in the latent space to each token's top k, one request at a time."""

    is_sparse = True

    def __init__(self, *, indexer, topk_indices_buffer, **kwargs):
        super().__init__(**kwargs)
        self._indexer, self._chosen_earlier = indexer, topk_indices_buffer

    def record_logical_topk_ready(self):
        """On a GPU, this orders two streams."""

    def do_kv_cache_update(self, latent, rotary, kv_cache, slot_mapping, *args, **kwargs):
        pages.write_latents(kv_cache, slot_mapping, latent, rotary)

    def forward_mqa(self, query, kv_cache, metadata, layer):
        query = torch.cat(query, dim=-1) if isinstance(query, tuple) else query
        # vLLM gives a draft's indexer another buffer after it has built the layer.
        chosen = self._indexer.topk_indices_buffer if self._indexer else self._chosen_earlier
        output = query.new_zeros(*query.shape[:2], self.rank)
        for tokens, block_table, length in requests_of(metadata):
            context = pages.read_latents(kv_cache, block_table, length).to(query.dtype)
            visible = (chosen[tokens, :, None] == torch.arange(length)).any(1)
            scores = (query[tokens] @ context.T).masked_fill(~visible[:, None], -torch.inf)
            output[tokens] = (scores * self.scale).softmax(-1) @ context[:, : self.rank]
        return output, None


class SparseBackend(FlashMLASparseBackend):
    """The attention backend that the test platform selects for MLA with an indexer."""

    @staticmethod
    def get_impl_cls():
        return SparseAttention

    @staticmethod
    def get_builder_cls():
        return latent_attention.Builder
