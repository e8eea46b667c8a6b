"""One record of what a layer keeps in the KV cache, whichever release of vLLM declared it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from ucm_adapt.vllm.transfer.layout import Page, StatePage


class Kind(enum.Enum):
    """What a layer keeps of the tokens that came before."""

    FULL_ATTENTION = "full attention"  # the KV of every token
    SLIDING_WINDOW = "sliding window"  # the KV of the latest tokens
    CHUNKED_LOCAL = "chunked local attention"  # the KV since the last multiple of a fixed length
    RECURRENT = "recurrent state"  # one state, which sums up all the earlier tokens
    RING = "ring buffer"  # one block for each request, which its latest tokens overwrite in turn


@dataclass(frozen=True)
class Layer:
    """One of the caches that vLLM calls a layer. A decoder layer with an indexer has two."""

    kind: Kind
    page: Page | StatePage  # What one rank holds for one block.
    # How its pages pack quantised values with their scales, such as "nvfp4". It is empty if not.
    packing: str = ""
    # It has the keys by which sparse attention chooses the tokens to attend to.
    is_indexer: bool = False
    # Every tensor-parallel rank is known to compute the same bytes, as under MLA.
    is_replicated: bool = False
    # How many ranks decode context parallelism divides each block's tokens among.
    token_shards: int = 1
    # If not, vLLM's own hits leave the layer out, and there is nothing of it to store.
    is_prefix_cacheable: bool = True

    @property
    def is_state(self) -> bool:
        """Whether the layer keeps a recurrent state in place of keys and values."""
        return self.kind is Kind.RECURRENT

    @property
    def is_compressed(self) -> bool:
        """Whether the layer keeps one entry for several tokens."""
        return isinstance(self.page, Page) and self.page.tokens_per_entry > 1

    @property
    def block_tokens(self) -> int:
        """The tokens that one of the scheduler's blocks spans."""
        return self.page.tokens * self.token_shards

    @property
    def stored_bytes(self) -> int:
        """The bytes that one rank stores for one block."""
        if not self.is_prefix_cacheable:
            return 0
        return self.page.size + self.page.used_padding


# One cache group's layers, by name. A pipeline stage that has none of them has an empty group.
LayerGroup = Mapping[str, Layer]
