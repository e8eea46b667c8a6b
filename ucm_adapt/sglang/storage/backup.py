"""Saves the pages of one of HiCache's backups, and the earlier pages that storage lacks.

SGLang backs up a node of its radix tree, which begins and ends at any page. A chunk is named by all
the tokens before its end, and may begin in an earlier node. So a backup is given the whole path
from the tree's root. With that, it also saves again what storage has lost or never had: without
those chunks, no other server could reach the ones that follow.
"""

from __future__ import annotations

import bisect
import enum
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, compress
from typing import Any, NamedTuple

from ucm_adapt.sglang.storage.chunking import Prompt, Seed
from ucm_adapt.sglang.storage.chunks import Chunks
from ucm_adapt.sglang.storage.pages import SLOW_STORAGE
from ucm_adapt.sglang.storage.transfers import KV, Kind
from ucm_adapt.sglang.storage.windows import Window
from ucm_adapt.store import Chunk, Use


class Node(NamedTuple):
    """A node of the radix tree, as it was when the backup was queued."""

    tokens: Sequence[int]
    host_indices: Any  # a tensor or an array, with an index for each token
    is_filled: bool = True  # False while its KV is still on the way from the device
    window_indices: Any = None  # its indices in the sliding window's pool, if they stay valid


class Path:
    """The nodes from the tree's root to one that is backed up, which one or more backups share."""

    def __init__(self, nodes: Sequence[Node], seed: Seed, rest: Sequence[int] = ()) -> None:
        """`rest` has the tokens of the request's prompt that follow the last node."""
        self._nodes = nodes
        self._rest = rest
        self.seed = seed
        self.ends = list(accumulate(len(node.host_indices) for node in nodes))
        unfilled = (end for end, node in zip(self.ends, nodes, strict=True) if not node.is_filled)
        self.filled_from = max(unfilled, default=0)  # in tokens, like `ends`
        lacking = compress(self.ends, (node.window_indices is None for node in nodes))
        self.window_from = max(self.filled_from, max(lacking, default=0))
        # The first backup that runs sets these two.
        self.prompt: Prompt | None = None
        self.checked_pages: Mapping[str, int] = {}  # how far each pool is known to be stored

    def tokens(self, lookahead: int = 0) -> array[int]:
        """With a `lookahead`, each node's tokens end with that many of the next node's."""
        tokens = array("q")
        for node in self._nodes:
            tokens.extend(node.tokens[: len(node.host_indices)])
        last = self._nodes[-1]
        tokens.extend(self._rest or last.tokens[len(last.host_indices) :][:lookahead])
        return tokens

    def host_indices(self, start: int, end: int, kind: Kind = Kind.PAGES) -> list[int]:
        """The host indices of the tokens from `start` to `end`, in a pool of that kind."""
        indices: list[int] = []
        at = bisect.bisect_right(self.ends, start)
        while len(indices) < end - start:
            first = self.ends[at - 1] if at else 0
            node = self._nodes[at]
            of_node = node.window_indices if kind is Kind.WINDOW else node.host_indices
            indices += of_node[max(start - first, 0) : end - first].tolist()
            at += 1
        return indices


class Reason(enum.Enum):
    """Why a backup was queued."""

    # SGLang has a new node, at whose end a later hit may end: a prompt, an answer, a state
    # or a window.
    END = enum.auto()
    # SGLang has a new node that ends where a prefill step did, or has no window. It gets no tail.
    STEP = enum.auto()
    # A whole prompt has hit SGLang's own cache. So it makes no new node, but may still need a tail.
    LOCAL_HIT = enum.auto()
    # An earlier node of a path that is being saved has a state, which storage may have lost.
    EARLIER_STATE = enum.auto()
    # An earlier node has pages of the sliding window that the path's own backup reads. This backup
    # saves nothing: SGLang keeps those pages for as long as it is queued.
    HOLD = enum.auto()


class Backup:
    """The pages of a path up to `end_token`, of which the last `new_tokens` are new."""

    def __init__(self, path: Path, end_token: int, reason: Reason, new_tokens: int) -> None:
        self.path = path
        self.end_token = end_token
        self.reason = reason
        self.is_repair = reason not in (Reason.END, Reason.STEP)
        self.start_token = end_token if self.is_repair else end_token - new_tokens
        self.is_saved: dict[str, bool] = {}  # for each pool that has been tried


class _Step(NamedTuple):
    """The last prefill step that was saved."""

    prompt: Prompt
    namespace: bytes
    # For each pool, the whole chunks before this page have just been found or saved.
    stored_pages: dict[str, int]


class Saver:
    """Runs backups. Only SGLang's backup thread calls this."""

    def __init__(self, chunks: Chunks, has_backlog: Callable[[], bool]) -> None:
        """`has_backlog` says whether so many saves are waiting that this one has to end."""
        self._chunks = chunks
        self._has_backlog = has_backlog
        self._last_step: _Step | None = None

    def save(self, backup: Backup, pool: str, kind: Kind, host_indices: Sequence[int]) -> bool:
        """Saves the backup's pages in `pool`, and says whether they are stored.

        SGLang asks for the KV in batches, of which the first saves all. It asks for a window or a
        state first, but those are useless without the KV. Only a state's `host_indices` are read.
        """
        if backup.reason is not Reason.HOLD and pool not in backup.is_saved:
            backup.is_saved[pool] = False  # so that a save which raises is not tried again
            backup.is_saved[pool] = self._save(backup, pool, kind, host_indices)
        # SGLang would log a failed repair as lost pages.
        return backup.is_repair or backup.is_saved[pool]

    def _save(self, backup: Backup, pool: str, kind: Kind, host_indices: Sequence[int]) -> bool:
        if kind is Kind.PAGES:
            return self._save_pages(backup, pool)
        self.save(backup, KV, Kind.PAGES, ())
        if not backup.is_saved[KV]:
            return False
        if not self._chunks.pools[pool].is_writer:
            return True
        if kind is Kind.STATE:
            return self._save_state(backup, pool, host_indices)
        return backup.is_repair or self._save_window(backup, pool)

    def _save_pages(self, backup: Backup, pool: str) -> bool:
        chunks, chunking = self._chunks, self._chunks.chunking
        start = backup.start_token // chunking.page_size
        end = backup.end_token // chunking.page_size
        if self._has_backlog():
            if end > start:
                chunks.transfers.count_dropped(end - start, SLOW_STORAGE)
            return False
        if not chunks.pools[pool].is_writer:
            return True
        prompt, use = self._prompt_of(backup.path), Use.now()
        if backup.reason is Reason.LOCAL_HIT:
            # The prompt's own tail, or another prompt's chunk, may reach past the node.
            found = chunks.find(pool, prompt, 0, end, for_save=True)
            if found >= end:
                chunks.touch(pool, prompt, chunking.whole(0, found) + chunking.tails(found), use)
                return True
        # A path's own backup is queued before those of its earlier states, and covers their chunks.
        objects = [] if backup.reason is Reason.EARLIER_STATE else chunking.whole(0, end)
        if backup.reason is not Reason.STEP:
            objects += chunking.tails(end)
        old = [pages for pages in objects if pages.stop <= start]
        checked = 0 if backup.is_repair else backup.path.checked_pages.get(pool, 0)
        lost = chunks.lost(pool, prompt, [pages for pages in old if pages.stop > checked])
        # Eviction takes the oldest chunks first, and a chunk is useless without those before it.
        chunks.touch(pool, prompt, set(old).difference(lost), use)
        needed = lost + objects[len(old) :]
        # A node that is not filled yet has a backup of its own to come.
        ready = [
            each for each in needed if each.start * chunking.page_size >= backup.path.filled_from
        ]
        is_saved = self._write(backup.path, pool, Kind.PAGES, list(map(prompt.chunk, ready)), use)
        if backup.reason is Reason.STEP:
            if self._last_step is None or self._last_step.prompt is not prompt:
                self._last_step = _Step(prompt, chunks.namespace, {})
            if is_saved and ready == needed:
                self._last_step.stored_pages[pool] = chunking.chunk_start(end)
        return is_saved

    def _save_window(self, backup: Backup, pool: str) -> bool:
        chunks, chunking, path = self._chunks, self._chunks.chunking, backup.path
        held_from, start, end = (
            token // chunking.page_size
            for token in (path.window_from, backup.start_token, backup.end_token)
        )
        prompt, use = self._prompt_of(path), Use.now()
        objects = Window(chunking).to_save(prompt, held_from, start, end)
        old = [each for each in objects if each.first + each.blocks <= start]
        needed = chunks.refresh(pool, prompt, old, use) + objects[len(old) :]
        return self._write(path, pool, Kind.WINDOW, needed, use)

    def _write(self, path: Path, pool: str, kind: Kind, objects: Sequence[Chunk], use: Use) -> bool:
        """Writes the objects in order. So if it has to stop, it has saved a chain's head."""
        chunks, size = self._chunks, self._chunks.chunking.page_size
        total = unstarted = sum(chunk.blocks for chunk in objects)
        cause = "an earlier part of their prompt could not be saved"

        def batches() -> Iterator[list[Chunk]]:
            nonlocal unstarted, cause
            for batch in chunks.batches(objects):
                if self._has_backlog():
                    cause = SLOW_STORAGE
                    return
                unstarted -= sum(chunk.blocks for chunk in batch)
                yield batch

        def slots_of(pages: range) -> list[int]:
            indices = path.host_indices(pages.start * size, pages.stop * size, kind)
            return chunks.pools[pool].slots(indices, len(pages))

        prompt = self._prompt_of(path)
        saved = sum(chunks.move(pool, prompt, batches(), slots_of, use, is_load=False))
        if unstarted:
            chunks.transfers.count_dropped(unstarted, cause)
        return saved == total

    def _save_state(self, backup: Backup, pool: str, host_indices: Sequence[int]) -> bool:
        chunks, end = self._chunks, backup.end_token // self._chunks.chunking.page_size
        prompt, state = self._prompt_of(backup.path), range(end - 1, end)
        if backup.is_repair and not chunks.lost(pool, prompt, [state]):
            return True
        slots, batch = chunks.pools[pool].slots(host_indices, 1), [prompt.chunk(state)]
        return any(
            list(chunks.move(pool, prompt, [batch], lambda _: slots, Use.now(), is_load=False))
        )

    def _prompt_of(self, path: Path) -> Prompt:
        """Returns the path's prompt.

        A prefill step takes that over from the step before it, with what is known to be stored.
        Otherwise a long prompt would be hashed and looked up from its start at every step.
        """
        if path.prompt is not None:
            return path.prompt
        chunking, step = self._chunks.chunking, self._last_step
        tokens = path.tokens(chunking.lookahead)
        if step is not None and step.prompt.grow_into(tokens, path.seed):
            self._last_step, path.prompt = None, step.prompt
            if step.namespace == self._chunks.namespace:
                path.checked_pages = step.stored_pages
        else:
            path.prompt = Prompt(tokens, path.seed, chunking.page_size, chunking.lookahead)
        return path.prompt
