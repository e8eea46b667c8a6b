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
from ucm_adapt.store import Faults, Memory, Store, StoreConfig
from ucm_adapt.store.address import UNTAGGED

STATES = "mamba"
NAMESPACE, OLD_NAMESPACE = bytes(16), bytes([1] * 16)
PAGE_BYTES = 32
SLOTS = 32768
BATCH = 128  # SGLang's


def page_hashes(tokens, page_size):
    """A stand-in for SGLang's hashes. A page's hash also serves as its KV."""
    hashes, last = [], b""
    for end in range(page_size, len(tokens) + 1, page_size):
        last = hashlib.sha256(last + repr(list(tokens[end - page_size : end])).encode()).digest()
        hashes.append(last)
    return hashes


class Rank:
    def __init__(self, root, page_size=1, chunk_tokens=256, *, format_1=False, **settings):
        settings = {"store_pipeline": "Posix", "cache_buffer_capacity_gb": 0.05} | settings
        config = StoreConfig([root] if "Posix" in settings["store_pipeline"] else [], **settings)
        self.faults = Faults()
        self.store = Store(config, faults=self.faults)
        has_both = config.has_memory_tier and config.is_shared
        self._storage = Store(config.for_lookups()) if has_both else None
        self.page_size = page_size
        self.host = {pool: bytearray(SLOTS * PAGE_BYTES) for pool in (KV, STATES)}
        chunking = Chunking.of(page_size, chunk_tokens)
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
        size, indices = self.page_size if pool == KV else 1, array("q")
        for content, slot in zip(contents, self._slots, strict=False):
            self.host[pool][slot * PAGE_BYTES : (slot + 1) * PAGE_BYTES] = content
            indices.extend(range(slot * size, (slot + 1) * size))
        return indices

    def contents(self, pool, indices):
        size = self.page_size if pool == KV else 1
        starts = (index // size * PAGE_BYTES for index in indices[::size])
        return [bytes(self.host[pool][start : start + PAGE_BYTES]) for start in starts]

    def nodes(self, tokens, ends):
        """Puts the KV of `tokens` in the host pool, as nodes that end at these tokens."""
        indices = self.allocate(KV, page_hashes(tokens[: ends[-1]], self.page_size))
        spans = itertools.pairwise([0, *ends])
        return [Node(array("q", tokens[a:b]), indices[a:b]) for a, b in spans]

    def back_up(self, nodes, reason=Reason.END, *, seed=None, rest=(), has_state=False):
        """Backs up the last node. A state's bytes are those of its last page, reversed."""
        path = Path(nodes, seed or Seed(), rest)
        backup = Backup(path, path.ends[-1], reason, len(nodes[-1].tokens))
        if has_state:
            last_page = page_hashes(path.tokens(), self.page_size)[-1]
            self._saver.save(backup, STATES, self.allocate(STATES, [last_page[::-1]]))
        return self._saver.save(backup, KV, nodes[-1].host_indices)

    def save(self, tokens, **options):
        end = len(tokens) - len(tokens) % self.page_size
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
        hashes = page_hashes(tokens[:-1], self.page_size)[start:]
        prompt = Prompt(tokens, seed or Seed(), self.page_size)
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
                    loaded += prefetch.load(KV, keys[at : at + BATCH], batch)
        if has_state and keys:
            state = self.allocate(STATES, [bytes(PAGE_BYTES)])
            assert prefetch.load(STATES, keys[-1:], state) == 1
            assert self.contents(STATES, state) == [bytes.fromhex(keys[-1])[::-1]]
        assert [each.hex() for each in self.contents(KV, indices)[:loaded]] == keys[:loaded]
        return loaded * size

    def hit(self, tokens, local=0, *, seed=None, has_state=False):
        """Looks a prompt up and loads it. Returns the tokens that came from the store."""
        prefetch, keys = self.prefetch(tokens, local, seed)
        keys = keys[: prefetch.count_stored(keys)]
        if has_state:
            states = prefetch.lookup_extra_pool(STATES, keys, 1)
            keys = keys[: max(itertools.compress(itertools.count(1), states), default=0)]
        return self.load(prefetch, keys, has_state)

    def counts(self):
        """The metrics since the last call."""
        snapshot = self.sources.pages.take_snapshot()
        return snapshot["counts"] if snapshot else {}

    def _pools(self, chunk_pages):
        kv = Memory.from_buffer(self.host[KV], [PAGE_BYTES], chunk_blocks=chunk_pages)
        states = Memory.from_buffer(self.host[STATES], [PAGE_BYTES])
        return {KV: Pool(kv, self.page_size, 0, 0), STATES: Pool(states, 1, 1, 0)}
