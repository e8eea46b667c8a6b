"""Divides a sequence of pages into the objects that store it, and names those.

Take pages of one token, chunks of 256, and a prompt of 300 tokens. Its objects are the chunk of
pages 0 to 256, the tail of pages 256 to 288, and the *stub* of pages 288 to 300. A tail ends at a
multiple of 16 tokens so that a lookup need only try 15 tails and then 15 stubs, and not 255 tails.
With pages of 16 tokens or more, a tail can end at any page, and there are no stubs.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ucm_adapt.chain import LINK_TOKENS, TokenChain
from ucm_adapt.store import Chunk, Fragment

# The store reads and verifies a chunk in parts, each of which has the same piece of every page.
# Stored chunks record these sizes, so changing either would make them unreadable.
_PART_BYTES = 4 << 20
_PIECE_ALIGNMENT = 4096


class Chunking(NamedTuple):
    """The sizes of the objects. Its methods give an object as the range of its pages' positions."""

    page_size: int  # in tokens
    chunk_pages: int
    grain_pages: int  # A tail's length is a multiple of this, and so is a chunk's.
    window_pages: int = 0  # of the sliding window, if it has a pool
    lookahead: int = 0  # the tokens after a page that shape it, as they do an EAGLE draft's KV

    @classmethod
    def of(
        cls, page_size: int, chunk_tokens: int, window_tokens: int = 0, lookahead: int = 0
    ) -> Chunking:
        pages = max(1, chunk_tokens // page_size)
        divisors = (grain for grain in range(1, pages + 1) if pages % grain == 0)
        grain = min(divisors, key=lambda grain: abs(grain * page_size - LINK_TOKENS))
        return cls(page_size, pages, grain, -(-window_tokens // page_size), lookahead)

    @property
    def chunk_tokens(self) -> int:
        return self.chunk_pages * self.page_size

    def chunk_start(self, page: int) -> int:
        return page - page % self.chunk_pages

    def whole(self, start: int, end: int) -> list[range]:
        """The whole chunks that end after `start`, and at or before `end`."""
        size = self.chunk_pages
        firsts = range(self.chunk_start(start), self.chunk_start(end), size)
        return [range(first, first + size) for first in firsts]

    def tails(self, end: int) -> list[range]:
        """The tail and the stub that lead from the last whole chunk to `end`, if it needs any."""
        tail_end = end - end % self.grain_pages
        return [
            pages
            for pages in (range(self.chunk_start(end), tail_end), range(tail_end, end))
            if pages
        ]


def split_into_parts(fragments: Sequence[Fragment], chunk_pages: int) -> list[list[Fragment]]:
    """Cuts a page's bytes, in their order, so that a chunk's parts have about 4 MiB at most.

    Most of SGLang's layouts keep all of a page's keys in one fragment. As one part, those would
    need a buffer of half a chunk. Fragments are never joined, since the store can copy consecutive
    pages at once only within a part of one fragment.
    """
    limit = max(1, _PART_BYTES // chunk_pages // _PIECE_ALIGNMENT) * _PIECE_ALIGNMENT
    return [
        [Fragment(address + offset, min(limit, size - offset), stride)]
        for address, size, stride in fragments
        for offset in range(0, size, limit)
    ]


class Seed(NamedTuple):
    """What shapes a request's KV, or sets it apart, besides its tokens."""

    salt: str | None = None
    adapter: bytes = b""


class Prompt:
    """A request's tokens from its start, which name its objects. Use it on one thread at a time."""

    def __init__(
        self, tokens: Iterable[int], seed: Seed, page_size: int, lookahead: int = 0
    ) -> None:
        """An object's name also covers the `lookahead` tokens that follow it."""
        self._lookahead = lookahead
        self._tokens = array("q", tokens)
        self._seed = seed
        self._page_size = page_size
        self._chain = TokenChain(self._tokens, seed.salt, adapter=seed.adapter)
        self.owner = self._chain.owner

    @property
    def pages(self) -> int:
        return max(0, len(self._tokens) - self._lookahead) // self._page_size

    def has_at(self, start: int, tokens: Iterable[int]) -> bool:
        """Whether these are the prompt's tokens from the page `start` on."""
        wanted, first = array("q", tokens), start * self._page_size
        return self._tokens[first : first + len(wanted)] == wanted

    def grow_into(self, tokens: array[int], seed: Seed) -> bool:
        """Becomes the longer prompt `tokens`, if that starts with this one. Says whether it did."""
        known = len(self._tokens)
        if seed != self._seed or tokens[:known] != self._tokens:
            return False
        self._tokens.extend(tokens[known:])
        return True

    def chunk(self, pages: range, part: range | None = None) -> Chunk:
        """The object that holds exactly `pages`, or that `part` of it."""
        wanted = pages if part is None else part
        name = self._chain.at(pages.stop * self._page_size + self._lookahead)
        return Chunk(name, wanted.start, len(wanted))

    def hashes(self, ends: range) -> list[bytes]:
        """The names of the objects that end before each of these pages."""
        size, ahead = self._page_size, self._lookahead
        lengths = range(ends.start * size + ahead, ends.stop * size + ahead, ends.step * size)
        return self._chain.at_each(lengths)
