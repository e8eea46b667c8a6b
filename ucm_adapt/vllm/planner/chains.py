"""Names a request's blocks in the store, in format 2 or in format 1.

Every block has a hash, which is that of the prefix that ends with it. Format 2 stores a chunk under
the hash of its last block. Format 1 is the case in which every chunk is one block, and its hashes
are those of `keys.Chain`.
"""

from __future__ import annotations

from collections.abc import Sequence

from ucm_adapt.chain import TokenChain
from ucm_adapt.keys import Chain, HashedBlocks
from ucm_adapt.store import Use
from ucm_adapt.vllm.messages import BlockRun, LoraKey
from ucm_adapt.vllm.planner.groups import Group
from ucm_adapt.vllm.planner.inputs import Inputs


class BlockHashes(HashedBlocks):
    """The hashes of a request's blocks in format 2.

    A draft model's KV depends on the tokens that follow a block. With `lookahead`, a block has the
    hash of a prefix that is so many tokens longer.
    """

    def __init__(self, namespace: bytes, unit: int, chain: TokenChain, lookahead: int = 0) -> None:
        super().__init__(namespace, unit)
        self.owner = chain.owner
        self._chain = chain
        self._lookahead = lookahead

    def extend(self, tokens: Sequence[int], blocks: int) -> None:
        """Grows to `blocks` hashes, or to as many as the request's `tokens` are enough for."""
        last = min(blocks * self.unit + self._lookahead, len(tokens))
        first = self.tokens + self.unit + self._lookahead
        self.hashes += self._chain.at_each(range(first, last + 1, self.unit))


AnyChain = BlockHashes | Chain


def chain_in_format_2(
    namespace: bytes, inputs: Inputs, lora_key: LoraKey | None, unit: int, lookahead: int
) -> AnyChain:
    adapter = lora_key.checkpoint if lora_key else b""
    chain = TokenChain(inputs.tokens, inputs.salt, adapter=adapter, media=inputs.media)
    return BlockHashes(namespace, unit, chain, lookahead)


def chain_in_format_1(
    namespace: bytes, inputs: Inputs, lora_key: LoraKey | None, unit: int, lookahead: int
) -> Chain:
    adapter = lora_key.digests if lora_key else ()
    return Chain(
        namespace, unit, inputs.salt, adapter=adapter, media=inputs.media, lookahead=lookahead
    )


def owner_of(chain: AnyChain) -> bytes | None:
    """The owner tag in the names of the chain's chunks, or None if the chain is format 1's."""
    return chain.owner if isinstance(chain, BlockHashes) else None


def hash_at(chain: AnyChain, group: Group, position: int) -> bytes:
    """The group's blocks can be smaller than the chain's unit, if no chunk ends between units."""
    units, rest = divmod((position + 1) * group.block_tokens, chain.unit)
    assert not rest, "no chunk can end with this block"
    return chain.hashes[units - 1]


def stored_run(
    chain: AnyChain,
    group: Group,
    positions: range,
    block_ids: list[int],
    time_ns: int,
    stored_blocks: int = 0,
) -> BlockRun:
    """Names stored blocks by the chunks that hold them, for a message to the workers.

    `stored_blocks` is where a lookup found the stored prefix to end, which gives a tail its name.
    With chunks of 16 and a prefix of 27 blocks, blocks 10 to 19 are the last six of the chunk that
    is named after block 15, and the first four of the tail that is named after block 26.
    """
    size, end = group.chunk_blocks, max(stored_blocks, positions.stop)
    starts = range(group.chunk_start(positions.start), positions.stop, size) if positions else ()
    hashes = [hash_at(chain, group, min(start + size, end) - 1) for start in starts]
    spans = [range(max(at, positions.start), min(at + size, positions.stop)) for at in starts]
    use = Use(time_ns, positions.start)
    return BlockRun(group.index, hashes, block_ids, use, spans, owner_of(chain))
