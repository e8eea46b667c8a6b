"""One kind of attention metadata for all the caches, since vLLM's builders are slow on a CPU."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionMetadataBuilder


@dataclass
class Metadata:
    """A step's requests in one cache group."""

    query_start_loc: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor  # By token. vLLM makes it negative where a replay must not write.
    replay_start: torch.Tensor | None  # The position from which each request has a window.

    def requests(self):
        """Yields each request's row, and its part of the step's tokens."""
        for row, (start, stop) in enumerate(pairwise(self.query_start_loc.tolist())):
            if start < stop:
                yield row, slice(start, stop)

    def slots(self, cache, row, entries):
        """The slots of a request's entries, which count from the start of its prompt."""
        size = cache.shape[1]
        return self.block_table[row, entries // size].long() * size + entries % size


class Builder(AttentionMetadataBuilder):
    """Builds the `Metadata` of one step."""

    def __init__(self, *args, **kwargs):  # The base class declares it abstract.
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False, replay_start=None):
        batch = common_attn_metadata
        starts = batch.query_start_loc[: batch.num_reqs + 1]
        return Metadata(starts, batch.block_table_tensor, batch.slot_mapping, replay_start)


def metadata_of(layer):
    return get_forward_context().attn_metadata[layer.prefix]
