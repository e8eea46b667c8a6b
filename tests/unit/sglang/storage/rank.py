"""One rank's host pools and store, driven as SGLang's storage threads drive them."""

import hashlib
import itertools
from array import array

from ucm_adapt.sglang.storage.backup import Backup, Node, Path, Reason, Saver
from ucm_adapt.sglang.storage.chunking import Chunking, Prompt, Seed
from ucm_adapt.sglang.storage.chunks import Chunks
from ucm_adapt.sglang.storage.pages import KV, Pages, Pool
from ucm_adapt.sglang.storage.prefetch import Prefetch
from ucm_adapt.sglang.storage.sources import Sources
from ucm_adapt.sglang.storage.transfers import Kind
from ucm_adapt.store import Faults, Memory, Store, StoreConfig
from ucm_adapt.store.address import UNTAGGED

STATES, WINDOW, INDEXER = "mamba", "swa", "indexer"
NAMESPACE, OLD_NAMESPACE = bytes(16), bytes([1] * 16)
PAGE_BYTES = 32
SLOTS = 32768
BATCH = 128  # SGLang's


def page_hashes(tokens, page_size, lookahead=0):
    """A stand-in for SGLang's hashes. A page's hash also serves as its KV."""
    hashes, last = [], b""
    for end in range(page_size, len(tokens) + 1 - lookahead, page_size):
        page = list(tokens[end - page_size : end + lookahead])
        last = hashlib.sha256(last + repr(page).encode()).digest()
        hashes.append(last)
    return hashes


def in_pool(pool, hashes):
    """The bytes of these pages in another pool than the KV's."""
    return [hashlib.sha256(pool.encode() + each).digest() for each in hashes]


class Rank:
    """With `window`, the model has a sliding window of that many tokens."""

    def __init__(
        self,
        root,
        page_size=1,
        chunk_tokens=256,
        *,
        format_1=False,
        window=0,
        has_indexer=False,
        lookahead=0,
        **settings,
    ):
        settings = {"store_pipeline": "Posix", "cache_buffer_capacity_gb": 0.05} | settings
        config = StoreConfig([root] if "Posix" in settings["store_pipeline"] else [], **settings)
        self.faults = Faults()
        self.store = Store(config, faults=self.faults)
        has_both = config.has_memory_tier and config.is_shared
        self._storage = Store(config.for_lookups()) if has_both else None
        self.page_size = page_size
        self.host = {pool: bytearray(SLOTS * PAGE_BYTES) for pool in (KV, STATES, WINDOW, INDEXER)}
        self._has_indexer, self._lookahead = has_indexer, lookahead
        chunking = Chunking.of(page_size, chunk_tokens, window, lookahead)
        self._window_pages = chunking.window_pages
        pages = Pages(
            self.store, NAMESPACE, self._pools(1), 0, lambda: False, self._storage, UNTAGGED
        )
        chunks = Chunks(pages.transfers, NAMESPACE, self._pools(chunking.chunk_pages), chunking)
        self.old = pages.beside(OLD_NAMESPACE, pages.pools, None)
        self.sources = Sources(chunks, pages, self.old if format_1 else None)
        self.has_backlog = lambda: False
        self._saver = Saver(chunks, lambda: self.has_backlog())
        # Consecutive pages of a prompt are not neighbours in the pool.
        self._slots = itertools.cycle(range(SLOTS - 1, -1, -1))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.faults.heal()
        for store in filter(None, (self.store, self._storage)):
            store.close()

    def allocate(self, pool, contents):
        """Puts each of `contents` in a page of the host pool, and returns their host indices."""
        size, indices = 1 if pool == STATES else self.page_size, array("q")
        for content, slot in zip(contents, self._slots, strict=False):
            self.host[pool][slot * PAGE_BYTES : (slot + 1) * PAGE_BYTES] = content
            if pool == KV:  # the indexer follows its indices
                (keys,) = in_pool(INDEXER, [content])
                self.host[INDEXER][slot * PAGE_BYTES : (slot + 1) * PAGE_BYTES] = keys
            indices.extend(range(slot * size, (slot + 1) * size))
        return indices

    def contents(self, pool, indices):
        size = 1 if pool == STATES else self.page_size
        starts = (index // size * PAGE_BYTES for index in indices[::size])
        return [bytes(self.host[pool][start : start + PAGE_BYTES]) for start in starts]

    def nodes(self, tokens, ends, window_from=0):
        """Puts the KV of `tokens` in the host pool, as nodes that end at these tokens.

        The nodes that start before `window_from` have lost their pages of the sliding window.
        """
        ahead = self._lookahead
        hashes = page_hashes(tokens[: ends[-1] + ahead], self.page_size, ahead)
        indices = self.allocate(KV, hashes)
        window = self.allocate(WINDOW, in_pool(WINDOW, hashes)) if self._window_pages else None
        return [
            Node(
                array("q", tokens[a : b + ahead]),
                indices[a:b],
                window_indices=window[a:b] if window and a >= window_from else None,
            )
            for a, b in itertools.pairwise([0, *ends])
        ]

    def back_up(self, nodes, reason=Reason.END, *, seed=None, rest=(), has_state=False):
        """Backs up the last node. A state's bytes are those of its last page, reversed."""
        path = Path(nodes, seed or Seed(), rest)
        backup = Backup(path, path.ends[-1], reason, len(nodes[-1].host_indices))
        if self._has_indexer:
            self._saver.save(backup, INDEXER, Kind.PAGES, ())
        if nodes[-1].window_indices is not None:
            self._saver.save(backup, WINDOW, Kind.WINDOW, ())
        if has_state:
            last_page = page_hashes(path.tokens(), self.page_size)[-1]
            self._saver.save(backup, STATES, Kind.STATE, self.allocate(STATES, [last_page[::-1]]))
        return self._saver.save(backup, KV, Kind.PAGES, ())

    def save(self, tokens, **options):
        end = (len(tokens) - self._lookahead) // self.page_size * self.page_size
        return self.back_up(self.nodes(tokens, [end]), **options)

    def save_in_format_1(self, tokens, has_state=False):
        hashes = page_hashes(tokens, self.page_size)
        keys = [each.hex() for each in hashes]
        self.old.save(KV, keys, self.allocate(KV, hashes))
        if has_state:
            self.old.save(STATES, keys[-1:], self.allocate(STATES, [hashes[-1][::-1]]))

    def prefetch(self, tokens, local=0, seed=None):
        """Returns a prefetch of all but the last token, and the hashes of its pages."""
        start = local // self.page_size
        hashes = page_hashes(tokens[:-1], self.page_size, self._lookahead)[start:]
        prompt = Prompt(tokens, seed or Seed(), self.page_size, self._lookahead)
        wanted = tokens[local : local + len(hashes) * self.page_size]
        pages = self.sources.single_pages(None)
        prefetch = Prefetch(self.sources.chunks, pages, prompt, start, wanted)
        return prefetch, [each.hex() for each in hashes]

    def load(self, prefetch, keys, has_state=False):
        """Loads in SGLang's batches, checks the bytes, and returns the tokens that arrived."""
        size, loaded = self.page_size, 0
        indices = self.allocate(KV, [bytes(PAGE_BYTES)] * len(keys))
        with prefetch.loading(keys, indices, lambda: False):
            for at in range(0, len(keys), BATCH):
                if loaded == at:
                    batch = indices[at * size : (at + BATCH) * size]
                    pools = (KV, INDEXER) if self._has_indexer else (KV,)
                    loaded += min(
                        [prefetch.load(pool, keys[at : at + BATCH], batch) for pool in pools]
                    )
        hashes = [bytes.fromhex(key) for key in keys[:loaded]]
        if self._has_indexer:
            assert self.contents(INDEXER, indices)[:loaded] == in_pool(INDEXER, hashes)
        if self._window_pages and keys:
            last = keys[-self._window_pages :]
            window = self.allocate(WINDOW, [bytes(PAGE_BYTES)] * len(last))
            assert prefetch.load(WINDOW, last, window, kind=Kind.WINDOW) == len(last)
            assert self.contents(WINDOW, window) == in_pool(WINDOW, hashes[-len(last) :])
        if has_state and keys:
            state = self.allocate(STATES, [bytes(PAGE_BYTES)])
            assert prefetch.load(STATES, keys[-1:], state, kind=Kind.STATE) == 1
            assert self.contents(STATES, state) == [bytes.fromhex(keys[-1])[::-1]]
        assert [each.hex() for each in self.contents(KV, indices)[:loaded]] == keys[:loaded]
        return loaded * size

    def hit(self, tokens, local=0, *, seed=None, has_state=False):
        """Looks a prompt up and loads it. Returns the tokens that came from the store."""
        prefetch, keys = self.prefetch(tokens, local, seed)
        keys = keys[: prefetch.count_stored(keys)]
        if self._has_indexer:
            keys = keys[: sum(prefetch.lookup_extra_pool(INDEXER, keys, None))]
        if self._window_pages and keys:
            ends = prefetch.window_ends(WINDOW, len(keys), self._window_pages)
            keys = keys[: max(ends, default=0)]
        if has_state:
            states = prefetch.lookup_extra_pool(STATES, keys, 1)
            keys = keys[: max(itertools.compress(itertools.count(1), states), default=0)]
        return self.load(prefetch, keys, has_state)

    def counts(self):
        """The metrics since the last call."""
        snapshot = self.sources.pages.take_snapshot()
        return snapshot["counts"] if snapshot else {}

    def _pools(self, chunk_pages):
        pools = {STATES: Pool(Memory.from_buffer(self.host[STATES], [PAGE_BYTES]), 1, 1, 0)}
        for name, group in ((KV, 0), (WINDOW, 2), (INDEXER, 3)):
            memory = Memory.from_buffer(self.host[name], [PAGE_BYTES], chunk_blocks=chunk_pages)
            pools[name] = Pool(memory, self.page_size, group, 0)
        return pools
