"""Remembers which of vLLM's block hashes may stand for tainted KV. See tracker.py."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

_LEAST_CAPACITY = 65_536


class TaintedHashes:
    """A hash stays tainted until vLLM's prefix cache has no block under it.

    Computing the block again is not enough, since vLLM keeps both copies and may serve either.
    """

    def __init__(
        self,
        is_cached: Callable[[bytes], bool],
        in_use: Callable[[], Iterable[Sequence[bytes]]],
        is_offloaded: bool,
    ) -> None:
        """`in_use` gives the hashes of each request that may still cache tainted KV.

        `is_offloaded` says that vLLM also keeps blocks in host memory, where we cannot see them.
        """
        self._is_cached = is_cached
        self._in_use = in_use
        self._is_offloaded = is_offloaded
        self._hashes: OrderedDict[bytes, None] = OrderedDict()  # the most recently added is last
        self._capacity = _LEAST_CAPACITY

    def __bool__(self) -> bool:
        return bool(self._hashes)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._hashes

    def add(self, hashes: Sequence[bytes], first: int, start: int) -> None:
        """Taints a request's hashes from block `first` on. Those before `start` are known."""
        # Any hit on a later block also covers the first. So the later ones need taints of their own
        # only if the first one's can be dropped, and with offloading that is only at capacity.
        end = first + 1 if self._is_offloaded else len(hashes)
        for block_hash in hashes[start:end]:
            self._hashes[block_hash] = None
            self._hashes.move_to_end(block_hash)
        if len(self._hashes) <= self._capacity:
            return
        if self._is_offloaded:
            # This only bounds our memory. Each hit adds its hash again, so the oldest is unused.
            self._hashes.popitem(last=False)
        else:
            self.drop_evicted(self._hashes)
            self._capacity = max(_LEAST_CAPACITY, 2 * len(self._hashes))

    def drop_evicted(self, hashes: Iterable[bytes]) -> None:
        """Drops the taint of each of these hashes that neither vLLM nor a request has any more."""
        if self._is_offloaded:  # an evicted block can come back from host memory
            return
        evicted = {each for each in hashes if each in self._hashes and not self._is_cached(each)}
        for used in self._in_use() if evicted else ():
            evicted.difference_update(used)
        for block_hash in evicted:
            del self._hashes[block_hash]

    def clear(self) -> None:
        self._hashes.clear()
