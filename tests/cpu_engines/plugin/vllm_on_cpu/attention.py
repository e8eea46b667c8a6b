"""Paged attention in plain torch, on FlashAttention's layout: [blocks, heads, tokens, K and V]."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)

FP8 = torch.float8_e4m3fn


@dataclass
class Metadata:
    """The fields of FlashAttention's metadata that this backend and sparse attention use."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    max_seq_len: int
    # FlashAttention 3 computes this from `seq_lens`, and it is valid only for those lengths. Here
    # it is `seq_lens` itself, so `forward` can catch code that changes one without the other.
    scheduler_metadata: torch.Tensor | None
    causal: bool  # It is false for the layers of a DFlash draft.
    # For each request, the first and last token of each image or frame that attends both ways.
    mm_prefix_range: dict[int, list[tuple[int, int]]] | None


class Builder(AttentionMetadataBuilder):
    """Builds the `Metadata` of one step."""

    def __init__(self, *args, **kwargs):  # The base class declares it abstract.
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        batch = common_attn_metadata
        return Metadata(
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.max_seq_len,
            scheduler_metadata=batch.seq_lens,
            causal=batch.causal,
            mm_prefix_range=batch.mm_req_doc_ranges,
        )


class Attention(AttentionImpl):
    """Causal attention over the paged KV cache, computed one request at a time."""

    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads,
        alibi_slopes,
        sliding_window,
        kv_cache_dtype,
        logits_soft_cap=None,
        attn_type="decoder",
        kv_sharing_target_layer_name=None,
        sinks=None,
        **kwargs,
    ):
        if attn_type != "decoder":
            raise NotImplementedError("the test backend has only causal attention")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.alibi_slopes, self.soft_cap, self.sinks = alibi_slopes, logits_soft_cap, sinks
        self.scale, self.window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        block_tokens = kv_cache.shape[2]
        real = slot_mapping >= 0
        slots = slot_mapping[real]
        rows = torch.cat([key, value], dim=-1)[: len(real)][real]
        if kv_cache.dtype == torch.uint8:  # The cache is fp8, and every scale is 1.
            rows = rows.to(FP8).view(torch.uint8)
        kv_cache[slots // block_tokens, :, slots % block_tokens] = rows

    def forward(self, layer, query, key, value, kv_cache, metadata, output, *args, **kwargs):
        if metadata is None:  # vLLM passes no metadata in a profiling run.
            return output.zero_()
        planned = metadata.scheduler_metadata
        assert planned is None or planned is metadata.seq_lens, "scheduled for other lengths"
        starts = metadata.query_start_loc.tolist()
        for row, length in enumerate(metadata.seq_lens.tolist()[: len(starts) - 1]):
            tokens = slice(starts[row], starts[row + 1])
            if tokens.start < tokens.stop:
                table = metadata.block_table[row]
                spans = (metadata.mm_prefix_range or {}).get(row, ())
                both_ways = spans if metadata.causal else [(0, length - 1)]
                output[tokens] = self._attend(query[tokens], kv_cache, table, length, both_ways)
        return output

    def _attend(self, query, kv_cache, block_table, length, both_ways=()):
        """Attend for one request of `length` tokens. `query` has only the last of those tokens."""
        first_query, window = length - len(query), self.window or length
        first_key = max(0, first_query - window + 1)
        blocks = block_table[: -(-length // kv_cache.shape[2])].long()
        context = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, first_key:length]
        if context.dtype == torch.uint8:
            context = context.view(FP8).to(query.dtype)
        keys, values = context[..., : self.head_size], context[..., self.head_size :]
        distance = torch.arange(first_query, length)[:, None] - torch.arange(first_key, length)
        visible = distance >= 0
        for first, last in both_ways:
            queries = slice(max(first - first_query, 0), max(last + 1 - first_query, 0))
            visible[queries, : max(last + 1 - first_key, 0)] = True
        visible &= distance < window
        if self.alibi_slopes or self.soft_cap or self.sinks is not None:
            return self._attend_by_scores(query, keys[0], values[0], distance, visible)
        attended = torch.nn.functional.scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            keys,
            values,
            attn_mask=visible,
            scale=self.scale,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)

    def _attend_by_scores(self, query, keys, values, distance, visible):
        """Compute the scores explicitly, which is slower, for ALiBi, soft caps and sinks."""
        keys, values = (t.repeat_interleave(self.num_heads // len(t), 0) for t in (keys, values))
        scores = torch.einsum("qhc,hkc->hqk", query, keys).float() * self.scale
        if self.soft_cap:
            scores = (scores / self.soft_cap).tanh() * self.soft_cap
        if self.alibi_slopes:
            scores -= torch.tensor(self.alibi_slopes)[:, None, None] * distance
        total = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1, keepdim=True)
        if self.sinks is not None:  # A sink takes a share of the softmax, but adds no value.
            total = total.logaddexp(self.sinks.float()[:, None, None])
        return torch.einsum("hqk,hkc->qhc", (scores - total).exp().to(values), values)


class TorchBackend(AttentionBackend):
    """The attention backend that the test platform selects for every model without MLA."""

    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(*args, **kwargs):
        return [MultipleOf(16)]

    @classmethod
    def supports_sliding_window(cls):
        return True

    # The oldest releases ask the backend for the KV layout. These two give FlashAttention's.

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, *args, **kwargs):
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension=False):
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)
