"""Finds and loads the pages of one of HiCache's prefetches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from ucm_adapt.sglang.storage.chunking import Prompt
from ucm_adapt.sglang.storage.chunks import Chunks
from ucm_adapt.sglang.storage.sources import SinglePages
from ucm_adapt.sglang.storage.transfers import KV, Kind
from ucm_adapt.sglang.storage.windows import Cover, find_covers
from ucm_adapt.store import Use


class Prefetch:
    """A request's pages that follow SGLang's own hit. Chunks come first, and then single pages.

    SGLang looks the pages up on one thread, and later loads them on another. It does both in
    batches of `keys`, its hashes of up to 128 pages, which take no account of chunks. So the first
    batch starts the work for all of them, and each batch is answered from the progress of that.
    """

    def __init__(
        self, chunks: Chunks, pages: SinglePages, prompt: Prompt, start: int, tokens: Sequence[int]
    ) -> None:
        """SGLang asks for the pages of `tokens`, which follow the prompt's first `start` pages."""
        self._chunks = chunks
        self.pages = pages
        self._prompt = prompt
        self._tokens = tokens
        self._wanted = range(start, start + len(tokens) // chunks.chunking.page_size)
        self._asked = 0
        self._first_key: str | None = None
        self._load: _Load | None = None
        self._found_in: dict[str, int] = {}
        self._covers: dict[str, dict[int, Cover]] = {}

    def count_stored(self, keys: Sequence[str], *, is_batch: bool = False) -> int:
        """Returns how many pages at the start of `keys` are stored.

        The keys are the first that are wanted, or if this `is_batch`, those after the last batch.
        """
        offset = self._asked if is_batch else 0
        self._asked = offset + len(keys)
        if offset == 0 and keys:
            self._first_key = keys[0]
        in_chunks = self._in_chunks(KV, offset, len(keys))
        return in_chunks + self.pages.count_stored(keys[in_chunks:])

    def lookup_extra_pool(self, pool: str, keys: Sequence[str], needed: int | None) -> list[bool]:
        """Says which of the first pages are stored in a pool of which a hit needs every page.

        With `needed` it says after which of them a state is stored, and may leave out early states.
        """
        start = self._wanted.start
        if needed is None:
            stored = [True] * self._in_chunks(pool, 0, len(keys))
        elif needed == 1:
            ends = self._chunks.find_states(pool, self._prompt, start, start + len(keys))
            stored = [end in ends for end in range(start + 1, max(ends, default=start) + 1)]
        else:
            raise ValueError(f"a hit needs more than the last page of the {pool} pool")
        return stored + self.pages.lookup_extra_pool(pool, keys[len(stored) :], needed)

    def window_ends(self, pool: str, pages: int, needed: int) -> set[int]:
        """Returns lengths of up to `pages` whose last `needed` pages are stored in chunks.

        It may leave out short ones.
        """
        start = self._wanted.start
        hit, stored_end = range(start, start + pages), self._found(KV)
        covers = find_covers(self._chunks, pool, self._prompt, hit, stored_end, needed)
        self._covers.setdefault(pool, {}).update(covers)
        return {end - start for end in covers}

    @contextmanager
    def loading(
        self,
        keys: Sequence[str],
        host_indices: Sequence[int],
        is_abandoned: Callable[[], bool],
        start_token: int | None = None,
    ) -> Iterator[None]:
        """The span in which every page of `keys` is loaded. They are the hit that ranks agree on.

        Reads run ahead of SGLang's batches. After the span, none touches the host pool any more.
        SGLang asks for a window or a state after the span, and that read ends within its own call.

        `start_token` is where SGLang says that the keys start, if it says so.
        """
        self._load = load = _Load(keys, host_indices, is_abandoned)
        planned = self._wanted.start * self._chunks.chunking.page_size
        has_same_first_key = self._first_key in (None, *keys[:1])
        load.starts_as_planned = start_token in (None, planned) and has_same_first_key
        try:
            yield
        finally:
            load.close()

    def load(
        self,
        pool: str,
        keys: Sequence[str],
        host_indices: Sequence[int],
        prefix_keys: Sequence[str] = (),
        kind: Kind = Kind.PAGES,
    ) -> int:
        """Returns how many pages at the start of the batch `keys` have arrived."""
        if (load := self._load) is None or (kind is Kind.PAGES and not load.is_open):
            raise RuntimeError("SGLang asks for pages outside HiCacheController._page_transfer")
        # Chunks are placed by their position, so another start would fill the wrong pages.
        if not load.starts_as_planned:
            raise ValueError("SGLang loads from another page than its prefetch was planned for")
        if kind is not Kind.PAGES:
            return self._load_last_pages(load, pool, kind, keys, host_indices)
        progress = load.progress[pool]
        offset = load.keys.index(keys[0], progress.given)
        in_chunks = self._in_chunks(pool, offset, len(keys))
        loaded = self._await_chunks(load, pool, offset, in_chunks) if in_chunks else 0
        if loaded == in_chunks < len(keys):
            indices = host_indices[loaded * self._chunks.chunking.page_size :]
            loaded += self.pages.load(pool, keys[loaded:], indices, [*prefix_keys, *keys[:loaded]])
        progress.given = offset + loaded
        return loaded

    def _found(self, pool: str) -> int:
        """The position at which the pool's stored chunks end.

        SGLang does not repeat the lookup of a hit that it had to put off, so a load may ask first.
        """
        if pool not in self._found_in:
            wanted = self._wanted
            if not self._prompt.has_at(wanted.start, self._tokens):
                raise ValueError("SGLang's prefetch does not start where the local hit ends")
            self._found_in[pool] = self._chunks.find(pool, self._prompt, wanted.start, wanted.stop)
        return self._found_in[pool]

    def _in_chunks(self, pool: str, offset: int, pages: int) -> int:
        return max(0, min(pages, self._found(pool) - self._wanted.start - offset))

    def _await_chunks(self, load: _Load, pool: str, offset: int, pages: int) -> int:
        """Waits for these pages, and returns how many at their start have arrived."""
        progress, transfers = load.progress[pool], self._chunks.transfers
        if progress.batches is None:
            progress.batches = self._start_chunks(load, pool)
        while progress.arrived < offset + pages and (more := next(progress.batches, 0)):
            progress.arrived += more
        loaded = max(0, min(pages, progress.arrived - offset))
        if pool == KV:
            transfers.count_hit(loaded, self._chunks.chunking.page_size)
        if loaded < pages and not load.is_abandoned() and not load.fell_short:
            load.fell_short = True
            transfers.count_recompute(len(load.keys) - progress.arrived)
        return loaded

    def _start_chunks(self, load: _Load, pool: str) -> Generator[int, None, None]:
        """Every pool of which a hit needs all pages has the host indices of the KV."""
        chunks, prompt, start = self._chunks, self._prompt, self._wanted.start
        slots, found = (
            chunks.pools[pool].slots(load.host_indices, len(load.keys)),
            self._found(pool),
        )
        # Another rank or pool, or the room in the host pool, may have cut the hit short.
        end = min(found, start + len(load.keys))
        objects = chunks.chunking.whole(start, found) + chunks.chunking.tails(found)
        parts = [
            prompt.chunk(pages, part)
            for pages in objects
            if (part := range(max(pages.start, start), min(pages.stop, end)))
        ]
        # Eviction takes the oldest chunks first, and a chunk is useless without those before it.
        chunks.touch(pool, prompt, chunks.chunking.whole(0, start), load.use)
        return chunks.move(
            pool,
            prompt,
            chunks.batches(parts),
            lambda pages: slots[pages.start - start : pages.stop - start],
            load.use,
            is_load=True,
            is_abandoned=load.is_abandoned,
        )

    def _load_last_pages(
        self, load: _Load, pool: str, kind: Kind, keys: Sequence[str], host_indices: Sequence[int]
    ) -> int:
        if list(keys) != list(load.keys[-(1 if kind is Kind.STATE else len(keys)) :]):
            raise ValueError(f"SGLang asks the {pool} pool for others than the hit's last pages")
        chunks, end = self._chunks, self._wanted.start + len(load.keys)
        wanted = range(end - len(keys), end)
        cover = self._state(pool, wanted) if kind is Kind.STATE else self._window(pool, wanted)
        if not cover and self.pages:
            return self.pages.load(pool, keys, host_indices)
        slots = chunks.pools[pool].slots(host_indices, len(keys))

        def slots_of(pages: range) -> Sequence[int]:
            return slots[pages.start - wanted.start : pages.stop - wanted.start]

        batches = chunks.batches(cover)
        loaded = sum(chunks.move(pool, self._prompt, batches, slots_of, load.use, is_load=True))
        if loaded < len(keys):
            chunks.transfers.count_recompute(len(keys) - loaded)
        return loaded

    def _state(self, pool: str, page: range) -> Cover:
        if self.pages and not self._chunks.stored(pool, self._prompt, [page]):
            return []
        return [self._prompt.chunk(page)]

    def _window(self, pool: str, wanted: range) -> Cover:
        """The lookup has not seen this end if it was skipped, or if another rank chose the end."""
        cover = self._covers.get(pool, {}).get(wanted.stop)
        if cover is None or cover[0].first != wanted.start:
            stored_end = self._found(KV)
            covers = find_covers(self._chunks, pool, self._prompt, wanted, stored_end, len(wanted))
            cover = covers.get(wanted.stop, [])
        return cover


@dataclass
class _Progress:
    """How far the load of one pool has come, in pages from its start."""

    batches: Generator[int, None, None] | None = None
    arrived: int = 0  # from chunks
    given: int = 0  # to SGLang, from any source


class _Load:
    """A prefetch's load."""

    def __init__(
        self, keys: Sequence[str], host_indices: Sequence[int], is_abandoned: Callable[[], bool]
    ) -> None:
        self.keys = keys
        self.host_indices = host_indices
        self.is_abandoned = is_abandoned
        self.is_open = True
        self.starts_as_planned = False
        self.fell_short = False
        self.use = Use.now()
        self.progress: defaultdict[str, _Progress] = defaultdict(_Progress)

    def close(self) -> None:
        self.is_open = False
        # The function may refer to SGLang's operation, which is all that keeps this plan alive.
        self.is_abandoned = lambda: True
        with ExitStack() as closing:
            for progress in self.progress.values():
                if progress.batches is not None:
                    closing.callback(progress.batches.close)
