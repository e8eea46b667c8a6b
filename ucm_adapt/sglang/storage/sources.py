"""All the places that a rank's pages can be in."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ucm_adapt.sglang.storage.chunks import Chunks
from ucm_adapt.sglang.storage.pages import Pages
from ucm_adapt.sglang.storage.transfers import KV


class Sources:
    """A server's own namespace, as chunks and as single pages, and its namespace in format 1."""

    def __init__(self, chunks: Chunks, pages: Pages, format_1: Pages | None) -> None:
        self.chunks = chunks
        self.pages = pages
        self.format_1 = format_1

    def pages_of(self, owner: bytes) -> Pages:
        """The single pages in the server's own namespace that have this owner tag."""
        return self.pages.beside(self.pages.namespace, self.pages.pools, owner)

    def single_pages(self, owner: bytes | None) -> SinglePages:
        """The single pages that a request reads: those of `owner`, if given, and format 1's."""
        own = None if owner is None else self.pages_of(owner)
        return SinglePages([each for each in (own, self.format_1) if each is not None])

    def move_to(self, namespace: bytes) -> None:
        """Switches to a private namespace, and reads no other from then on."""
        self.format_1 = None
        self.chunks.namespace = namespace
        self.pages.move_to(namespace)


class SinglePages:
    """Reads single pages from up to two sources as if they were one. With none, it costs nothing.

    The arguments are those of `Pages`.
    """

    def __init__(self, sources: Sequence[Pages]) -> None:
        self._sources = sources

    def __bool__(self) -> bool:
        return bool(self._sources)

    def count_stored(self, keys: Sequence[str]) -> int:
        """Returns how many pages of KV at the start of `keys` are stored."""
        found = 0
        # A prompt that starts in format 1 grows in format 2, so the first source is asked again.
        for turn, source in enumerate([*self._sources, *self._sources[:-1]]):
            more = sum(source.lookup(KV, keys[found:], prefix=True))
            found += more
            if turn and not more:
                break
        return found

    def lookup_extra_pool(self, pool: str, keys: Sequence[str], needed: int | None) -> list[bool]:
        found = [source.lookup_extra_pool(pool, keys, needed) for source in self._sources]
        return [any(flags) for flags in zip([False] * len(keys), *found, strict=True)]

    def load(
        self,
        pool: str,
        keys: Sequence[str],
        host_indices: Sequence[int],
        prefix_keys: Sequence[str] = (),
    ) -> int:
        """Returns how many pages at the start of `keys` have arrived."""
        if not self._sources:
            return 0
        first, last = self._sources[0], self._sources[-1]
        is_in_first = (
            [True] * len(keys) if first is last else first.lookup(pool, keys, prefix=False)
        )
        size, loaded = first.pools[pool].page_size, 0
        for is_first, run in itertools.groupby(is_in_first):
            end = loaded + len(list(run))
            indices, earlier = host_indices[loaded * size : end * size], keys[:loaded]
            source = first if is_first else last
            arrived = source.load(pool, keys[loaded:end], indices, [*prefix_keys, *earlier])
            loaded += [*arrived, False].index(False)
            if loaded < end:
                break
        return loaded
