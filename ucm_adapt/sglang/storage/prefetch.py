"""Finds and loads the pages of one of HiCache's prefetches."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from ucm_adapt.sglang.storage.chunking import Prompt
from ucm_adapt.sglang.storage.chunks import Chunks
from ucm_adapt.sglang.storage.sources import SinglePages
from ucm_adapt.sglang.storage.transfers import KV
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
        self._pages = pages
        self._prompt = prompt
        self._tokens = tokens
        self._wanted = range(start, start + len(tokens) // chunks.chunking.page_size)
        self._asked = 0
        self._first_key: str | None = None
        self._load: _Load | None = None

    def count_stored(self, keys: Sequence[str], *, is_batch: bool = False) -> int:
        """Returns how many pages at the start of `keys` are stored.

        The keys are the first that are wanted, or if this `is_batch`, those after the last batch.
        """
        offset = self._asked if is_batch else 0
        self._asked = offset + len(keys)
        if offset == 0 and keys:
            self._first_key = keys[0]
        in_chunks = self._in_chunks(offset, len(keys))
        return in_chunks + self._pages.count_stored(keys[in_chunks:])

    def lookup_extra_pool(self, pool: str, keys: Sequence[str], needed: int | None) -> list[bool]:
        """Says after which of the first pages a state is stored. It may leave out early states."""
        if needed != 1:
            raise ValueError(f"a hit needs more than the last page of the {pool} pool")
        start = self._wanted.start
        ends = self._chunks.find_states(pool, self._prompt, start, start + len(keys))
        stored = [False] * (max(ends, default=start) - start)
        for end in ends:
            stored[end - start - 1] = True
        return stored + self._pages.lookup_extra_pool(pool, keys[len(stored) :], needed)

    @contextmanager
    def loading(
        self,
        keys: Sequence[str],
        host_indices: Sequence[int],
        is_abandoned: Callable[[], bool],
        start_token: int | None = None,
    ) -> Iterator[None]:
        """The span in which the KV of `keys` is loaded. They are the hit that all ranks agree on.

        Reads run ahead of SGLang's batches. After the span, none touches the host pool any more.
        SGLang asks for a state only after the span, and that read ends within its own call.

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
    ) -> int:
        """Returns how many pages at the start of the batch `keys` have arrived."""
        if (load := self._load) is None or (pool == KV and not load.is_open):
            raise RuntimeError("SGLang asks for pages outside HiCacheController._page_transfer")
        # Chunks are placed by their position, so another start would fill the wrong pages.
        if not load.starts_as_planned:
            raise ValueError("SGLang loads from another page than its prefetch was planned for")
        if pool != KV:
            return self._load_state(load, pool, keys, host_indices)
        offset = load.keys.index(keys[0], load.given)
        in_chunks = self._in_chunks(offset, len(keys))
        loaded = self._await_chunks(load, offset, in_chunks) if in_chunks else 0
        if loaded == in_chunks < len(keys):
            indices = host_indices[loaded * self._chunks.chunking.page_size :]
            loaded += self._pages.load(KV, keys[loaded:], indices, [*prefix_keys, *keys[:loaded]])
        load.given = offset + loaded
        return loaded

    @cached_property
    def _found(self) -> int:
        """The position at which the stored chunks end.

        SGLang does not repeat the lookup of a hit that it had to put off, so a load may ask first.
        """
        if not self._prompt.has_at(self._wanted.start, self._tokens):
            raise ValueError("SGLang's prefetch does not start where the request's local hit ends")
        return self._chunks.find(self._prompt, self._wanted.start, self._wanted.stop)

    def _in_chunks(self, offset: int, pages: int) -> int:
        return max(0, min(pages, self._found - self._wanted.start - offset))

    def _await_chunks(self, load: _Load, offset: int, pages: int) -> int:
        """Waits for these pages, and returns how many at their start have arrived."""
        if load.progress is None:
            load.progress = self._start_chunks(load)
        while load.arrived < offset + pages and (more := next(load.progress, 0)):
            load.arrived += more
        loaded = max(0, min(pages, load.arrived - offset))
        self._chunks.transfers.count_hit(loaded, self._chunks.chunking.page_size)
        if loaded < pages and not load.is_abandoned():
            self._chunks.transfers.count_recompute(len(load.keys) - load.arrived)
        return loaded

    def _start_chunks(self, load: _Load) -> Generator[int, None, None]:
        chunks, prompt, start = self._chunks, self._prompt, self._wanted.start
        slots = chunks.pools[KV].slots(load.host_indices, len(load.keys))
        # Another rank, or the room in the host pool, may have cut the hit short.
        end = min(self._found, start + len(load.keys))
        objects = chunks.chunking.whole(start, self._found) + chunks.chunking.tails(self._found)
        parts = [
            prompt.chunk(pages, part)
            for pages in objects
            if (part := range(max(pages.start, start), min(pages.stop, end)))
        ]
        # Eviction takes the oldest chunks first, and a chunk is useless without those before it.
        chunks.touch(prompt, chunks.chunking.whole(0, start), load.use)
        return chunks.move(
            KV,
            prompt,
            chunks.batches(parts),
            lambda pages: slots[pages.start - start : pages.stop - start],
            load.use,
            is_load=True,
            is_abandoned=load.is_abandoned,
        )

    def _load_state(
        self, load: _Load, pool: str, keys: Sequence[str], host_indices: Sequence[int]
    ) -> int:
        if list(keys) != [load.keys[-1]]:
            raise ValueError(f"SGLang asks the {pool} pool for more than the hit's last page")
        chunks, end = self._chunks, self._wanted.start + len(load.keys)
        state = range(end - 1, end)
        if self._pages and not chunks.stored(pool, self._prompt, [state]):
            return self._pages.load(pool, keys, host_indices)
        slots, batch = chunks.pools[pool].slots(host_indices, 1), [self._prompt.chunk(state)]
        loaded = sum(
            chunks.move(pool, self._prompt, [batch], lambda _: slots, load.use, is_load=True)
        )
        if not loaded:
            chunks.transfers.count_recompute(1)
        return loaded


class _Load:
    """The progress of a prefetch's load, in pages from its start."""

    def __init__(
        self, keys: Sequence[str], host_indices: Sequence[int], is_abandoned: Callable[[], bool]
    ) -> None:
        self.keys = keys
        self.host_indices = host_indices
        self.is_abandoned = is_abandoned
        self.is_open = True
        self.starts_as_planned = False
        self.use = Use.now()
        self.progress: Generator[int, None, None] | None = None
        self.arrived = 0  # from chunks
        self.given = 0  # to SGLang, from any source

    def close(self) -> None:
        self.is_open = False
        # The function may refer to SGLang's operation, which is all that keeps this plan alive.
        self.is_abandoned = lambda: True
        if self.progress is not None:
            self.progress.close()
