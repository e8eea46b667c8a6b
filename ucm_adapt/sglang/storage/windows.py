"""Stores the pages of a sliding window, of which a hit needs only the last few.

They are cut into the same objects as attention KV, but SGLang may no longer have the start of the
first one that a hit needs. The rest of that object is then saved as a *remnant*, whose name also
covers its first page. So a lookup never takes a remnant for the whole object.

Take pages of one token, chunks of 256, a window of 128 and an answer that ends at 300. A hit there
needs the pages from 172 on: the chunk that ends at 256 or a remnant of it, the tail and the stub.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TypeAlias

from ucm_adapt.keys import digest
from ucm_adapt.sglang.storage.chunking import Chunking, Prompt
from ucm_adapt.sglang.storage.chunks import Chunks
from ucm_adapt.store import Chunk

# The parts of stored objects that make up the window of one hit, in order.
Cover: TypeAlias = list[Chunk]


class Window:
    """The objects of a sliding window. A *cut* is where a saved sequence ends."""

    def __init__(self, chunking: Chunking) -> None:
        self.chunking = chunking
        self.pages = chunking.window_pages

    def first_page(self, cut: int) -> int:
        """The first page that is of use to a hit at `cut`.

        A prompt that comes again hits one page before its own cut, to compute its last token.
        """
        return max(0, cut - self.pages - 1)

    def to_save(self, prompt: Prompt, held_from: int, new_from: int, cut: int) -> list[Chunk]:
        """Returns the objects that have new pages or serve a hit at `cut`, and can be formed.

        SGLang holds the pages from `held_from` on, and those from `new_from` on are new.
        """
        first = max(self.first_page(cut), held_from)
        has_window = held_from <= max(0, cut - self.pages)
        objects = []
        for pages in self._objects(min(new_from, first), cut):
            if pages.start >= held_from:
                objects.append(prompt.chunk(pages))
            elif first in pages and has_window:
                objects.append(_remnant(prompt, range(first, pages.stop)))
        return objects

    def sources(self, prompt: Prompt, wanted: range, cut: int) -> Iterator[list[Chunk]]:
        """Yields, for each piece of `wanted`, the reads that can each supply that piece."""
        starts = (self.first_page(cut), cut - self.pages)
        for pages in self._objects(wanted.start, cut):
            if piece := range(max(pages.start, wanted.start), min(pages.stop, wanted.stop)):
                remnants = (range(at, pages.stop) for at in starts if pages.start < at <= piece[0])
                stored = [prompt.chunk(pages), *(_remnant(prompt, each) for each in remnants)]
                yield [Chunk(each.hash, piece.start, len(piece)) for each in stored]

    def _objects(self, first: int, cut: int) -> list[range]:
        objects = self.chunking.whole(first, cut) + self.chunking.tails(cut)
        return [pages for pages in objects if pages.stop > first]


def _remnant(prompt: Prompt, pages: range) -> Chunk:
    name = digest(prompt.chunk(pages).hash, b"remnant", b"%d" % pages.start)
    return Chunk(name, pages.start, len(pages))


def find_covers(
    chunks: Chunks, pool: str, prompt: Prompt, pages: range, stored_end: int, needed: int
) -> dict[int, Cover]:
    """Returns the last few ends of a hit of `pages` whose window is stored, each with its cover.

    A hit needs its last `needed` pages, but none before `pages`. `stored_end` is where the stored
    KV ends, which can be beyond `pages`. The search goes backwards in growing rounds, until one has
    found an end or time is up.

    For example, a prompt of 300 tokens comes again, so `pages` ends at 299 and `stored_end` is 300.
    The cut at 300 gives the end 299, whose cover is the pages 171 to 256, 256 to 288 and 288 to 299
    of three objects. The cut at 256 gives the end 256, if that whole chunk is stored.
    """
    chunking = chunks.chunking
    window = Window(chunking)
    deadline = time.monotonic() + chunks.transfers.store.config.lookup_timeout_ms / 1000
    end = min(stored_end, chunking.chunk_start(pages.stop + chunking.chunk_pages - 1))
    # The first round goes back to the end of a whole chunk, which other ranks are likely to have.
    after, step = chunking.chunk_start(pages.stop - 1) - 1, chunking.chunk_pages
    while end > pages.start and time.monotonic() < deadline:
        candidates = []
        for cut in chunks.possible_ends(prompt, max(pages.start, after), end):
            hit = min(cut, pages.stop)
            wanted = range(max(pages.start, hit - needed), hit)
            candidates.append((hit, list(window.sources(prompt, wanted, cut))))
        reads = [read for _, pieces in candidates for piece in pieces for read in piece]
        stored = chunks.stored_names(pool, prompt, reads)
        covers = {}
        for hit, pieces in candidates:
            cover = [next((read for read in each if read.hash in stored), None) for each in pieces]
            if all(cover):
                covers[hit] = list(filter(None, cover))
        if covers:
            return covers
        end, after, step = after, after - step, 2 * step
    return {}
