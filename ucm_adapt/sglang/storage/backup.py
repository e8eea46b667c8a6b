"""Saves the pages of one of HiCache's backups, and the earlier pages that storage lacks.

SGLang backs up a node of its radix tree, which begins and ends at any page. A chunk is named by all
the tokens before its end, and may begin in an earlier node. So a backup is given the whole path
from the tree's root. With that, it also saves again what storage has lost or never had: without
those chunks, no other server could reach the ones that follow.
"""

from __future__ import annotations

import bisect
import enum
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ucm_adapt.sglang.storage.chunking import Prompt, Seed
from ucm_adapt.sglang.storage.chunks import Chunks
from ucm_adapt.sglang.storage.pages import SLOW_STORAGE
from ucm_adapt.sglang.storage.transfers import KV
from ucm_adapt.store import Chunk, Use


class Node(NamedTuple):
    """A node of the radix tree, as it was when the backup was queued."""

    tokens: Sequence[int]
    host_indices: Any  # a tensor or an array, with an index for each token
    is_filled: bool = True  # False while its KV is still on the way from the device


class Path:
    """The nodes from the tree's root to one that is backed up, which one or more backups share."""

    def __init__(self, nodes: Sequence[Node], seed: Seed, rest: Sequence[int] = ()) -> None:
        """`rest` has the tokens of the request's prompt that follow the last node."""
        self._nodes = nodes
        self._rest = rest
        self.seed = seed
        self.ends = list(itertools.accumulate(len(node.host_indices) for node in nodes))
        unfilled = (end for end, node in zip(self.ends, nodes, strict=True) if not node.is_filled)
        self.filled_from = max(unfilled, default=0)  # in tokens, like `ends`
        self.prompt: Prompt | None = None  # set by the first backup that runs

    def tokens(self) -> array[int]:
        tokens = array("q")
        for node in self._nodes:
            tokens.extend(node.tokens[: len(node.host_indices)])
        tokens.extend(self._rest)
        return tokens

    def host_indices(self, start: int, end: int) -> list[int]:
        """The host indices of the tokens from `start` to `end`."""
        indices: list[int] = []
        at = bisect.bisect_right(self.ends, start)
        while len(indices) < end - start:
            first = self.ends[at - 1] if at else 0
            indices += self._nodes[at].host_indices[max(start - first, 0) : end - first].tolist()
            at += 1
        return indices


class Reason(enum.Enum):
    """Why a backup was queued."""

    # SGLang has a new node, at whose end a later hit may end: a prompt, an answer or a state.
    END = enum.auto()
    # SGLang has a new node that ends where a prefill step did. It gets no tail.
    STEP = enum.auto()
    # A whole prompt has hit SGLang's own cache. So it makes no new node, but may still need a tail.
    LOCAL_HIT = enum.auto()
    # An earlier node of a path that is being saved has a state, which storage may have lost.
    EARLIER_STATE = enum.auto()


class Backup:
    """The pages of a path up to `end_token`, of which the last `new_tokens` are new."""

    def __init__(self, path: Path, end_token: int, reason: Reason, new_tokens: int) -> None:
        self.path = path
        self.end_token = end_token
        self.reason = reason
        self.is_repair = reason in (Reason.LOCAL_HIT, Reason.EARLIER_STATE)
        self.start_token = end_token if self.is_repair else end_token - new_tokens
        self.is_saved: bool | None = None  # whether its KV is stored, once that has been tried


class _Step(NamedTuple):
    """The last prefill step that was saved."""

    prompt: Prompt
    namespace: bytes
    stored_pages: int  # The whole chunks before this page have just been found or saved.


class Saver:
    """Runs backups. Only SGLang's backup thread calls this."""

    def __init__(self, chunks: Chunks, has_backlog: Callable[[], bool]) -> None:
        """`has_backlog` says whether so many saves are waiting that this one has to end."""
        self._chunks = chunks
        self._has_backlog = has_backlog
        self._last_step: _Step | None = None

    def save(self, backup: Backup, pool: str, host_indices: Sequence[int]) -> bool:
        """Saves the backup's pages in `pool`, and says whether they are stored.

        SGLang asks for the KV in batches, of which the first saves all. It asks for a state first,
        but a state is useless without the KV. Only a state's `host_indices` are read.
        """
        if backup.is_saved is None:
            backup.is_saved = False  # so that a save which raises is not tried again
            backup.is_saved = self._save_kv(backup)
        is_saved = backup.is_saved and (pool == KV or self._save_state(backup, pool, host_indices))
        return is_saved or backup.is_repair  # SGLang would log a failed repair as lost pages

    def _save_kv(self, backup: Backup) -> bool:
        chunks, chunking = self._chunks, self._chunks.chunking
        start = backup.start_token // chunking.page_size
        end = backup.end_token // chunking.page_size
        if self._has_backlog():
            if end > start:
                chunks.transfers.count_dropped(end - start, SLOW_STORAGE)
            return False
        if not chunks.pools[KV].is_writer:
            return True
        prompt, checked_pages = self._prompt_of(backup.path)
        use = Use.now()
        if backup.reason is Reason.LOCAL_HIT:
            # The prompt's own tail, or another prompt's chunk, may reach past the node.
            found = chunks.find(prompt, 0, end, for_save=True)
            if found >= end:
                chunks.touch(prompt, chunking.whole(0, found) + chunking.tails(found), use)
                return True
        # A path's own backup is queued before those of its earlier states, and covers their chunks.
        objects = [] if backup.reason is Reason.EARLIER_STATE else chunking.whole(0, end)
        if backup.reason is not Reason.STEP:
            objects += chunking.tails(end)
        old = [pages for pages in objects if pages.stop <= start]
        lost = chunks.lost(KV, prompt, [pages for pages in old if pages.stop > checked_pages])
        # Eviction takes the oldest chunks first, and a chunk is useless without those before it.
        chunks.touch(prompt, set(old).difference(lost), use)
        needed = lost + objects[len(old) :]
        # A node that is not filled yet has a backup of its own to come.
        ready = [
            each for each in needed if each.start * chunking.page_size >= backup.path.filled_from
        ]
        is_saved = self._write(backup.path, prompt, ready, use)
        if backup.reason is Reason.STEP:
            stored = chunking.chunk_start(end) if is_saved and ready == needed else 0
            self._last_step = _Step(prompt, chunks.namespace, stored)
        return is_saved

    def _write(self, path: Path, prompt: Prompt, objects: Sequence[range], use: Use) -> bool:
        """Writes the objects in order. So if it has to stop, it has saved a chain's head."""
        chunks, size = self._chunks, self._chunks.chunking.page_size
        total = unstarted = sum(map(len, objects))
        cause = "an earlier part of their prompt could not be saved"

        def batches() -> Iterator[list[Chunk]]:
            nonlocal unstarted, cause
            for batch in chunks.batches(map(prompt.chunk, objects)):
                if self._has_backlog():
                    cause = SLOW_STORAGE
                    return
                unstarted -= sum(chunk.blocks for chunk in batch)
                yield batch

        def slots_of(pages: range) -> list[int]:
            indices = path.host_indices(pages.start * size, pages.stop * size)
            return chunks.pools[KV].slots(indices, len(pages))

        saved = sum(chunks.move(KV, prompt, batches(), slots_of, use, is_load=False))
        if unstarted:
            chunks.transfers.count_dropped(unstarted, cause)
        return saved == total

    def _save_state(self, backup: Backup, pool: str, host_indices: Sequence[int]) -> bool:
        chunks, end = self._chunks, backup.end_token // self._chunks.chunking.page_size
        (prompt, _), state = self._prompt_of(backup.path), range(end - 1, end)
        if backup.is_repair and not chunks.lost(pool, prompt, [state]):
            return True
        slots, batch = chunks.pools[pool].slots(host_indices, 1), [prompt.chunk(state)]
        return any(
            list(chunks.move(pool, prompt, [batch], lambda _: slots, Use.now(), is_load=False))
        )

    def _prompt_of(self, path: Path) -> tuple[Prompt, int]:
        """Returns the path's prompt, and the page up to which it is known to be stored.

        A prefill step takes both over from the step before it. Otherwise a long prompt would be
        hashed and looked up from its start at every step.
        """
        if path.prompt is not None:
            return path.prompt, 0
        tokens, step = path.tokens(), self._last_step
        if step is not None and step.prompt.grow_into(tokens, path.seed):
            self._last_step, path.prompt = None, step.prompt
            return path.prompt, step.stored_pages if step.namespace == self._chunks.namespace else 0
        path.prompt = Prompt(tokens, path.seed, self._chunks.chunking.page_size)
        return path.prompt, 0
