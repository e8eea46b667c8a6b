"""`ucm-adapt store prune`: removes whole namespaces, or files in the order of eviction."""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ucm_adapt.store import names
from ucm_adapt.tools.output.units import counted, files_text, size_text
from ucm_adapt.tools.store.tree import File, StoredNamespace, Tree

# Files with the same time of use are ordered by this many hex digits of their hashes.
_TIE_DIGITS = 8
_SIZE_BITS = 64


@dataclass
class NamespaceTotals:
    """What was removed from one namespace, and what it keeps.

    A file counts as a chunk in format 2, and as a block in format 1.
    """

    namespace: str
    removed_blocks: int = 0
    removed_bytes: int = 0
    kept_blocks: int = 0
    kept_bytes: int = 0
    format: int = 1
    removed_chunks: int = 0
    kept_chunks: int = 0

    def count(self, size: int, is_removed: bool) -> None:
        chunks, blocks = (1, 0) if self.format == 2 else (0, 1)
        if is_removed:
            self.removed_chunks += chunks
            self.removed_blocks += blocks
            self.removed_bytes += size
        else:
            self.kept_chunks += chunks
            self.kept_blocks += blocks
            self.kept_bytes += size

    def line(self) -> str:
        files = files_text(
            self.removed_chunks + self.kept_chunks, self.removed_blocks + self.kept_blocks
        )
        return f"{self.namespace}: {self.removed_chunks + self.removed_blocks} of {files}"


@dataclass(frozen=True)
class PruneReport:
    """The result of `store prune`. The field names are the keys of the JSON output."""

    dry_run: bool
    removed_blocks: int
    removed_bytes: int
    namespaces: list[NamespaceTotals]
    removed_chunks: int = 0

    def lines(self) -> list[str]:
        verb = "Would remove" if self.dry_run else "Removed"
        kept = size_text(sum(total.kept_bytes for total in self.namespaces))
        removed = files_text(self.removed_chunks, self.removed_blocks)
        return [
            *(total.line() for total in self.namespaces),
            f"{verb} {removed} ({size_text(self.removed_bytes)}), "
            f"leaving {kept} in {counted(len(self.namespaces), 'namespace')}.",
        ]


def prune(
    tree: Tree, prefixes: Sequence[str], older_than_s: float | None, max_bytes: int | None
) -> PruneReport:
    """Prunes the namespaces that `prefixes` selects.

    Files that have gone unused for `older_than_s` are removed, and so are the least recently used
    files beyond `max_bytes`. With neither limit, the namespaces are removed altogether.
    """
    namespaces = tree.select(prefixes)
    remove_all = older_than_s is None and max_bytes is None
    # A file is removed if its `_recency` is below the cutoff.
    cutoff = math.inf if remove_all else -math.inf
    if older_than_s is not None:
        cutoff = (time.time_ns() - round(older_than_s * 1e9)) << 4 * _TIE_DIGITS
    if max_bytes is not None:
        cutoff = max(cutoff, _recency_cutoff(tree, namespaces, max_bytes))

    # The files' times are read again here, so one that has been used since the cutoff was
    # computed is kept.
    def prune_directory(fan_out: Path) -> list[tuple[int, bool]]:
        results = [
            (file.size, _recency(file) < cutoff and tree.remove(file))
            for file in tree.blocks(fan_out)
        ]
        if remove_all:
            _remove_directory(tree, fan_out)
        return results

    totals = {each: NamespaceTotals(each.id, format=each.format.number) for each in namespaces}
    for namespace, results in tree.visit(namespaces, "pruning", prune_directory):
        for size, is_removed in results:
            totals[namespace].count(size, is_removed)
    if remove_all:
        for namespace, total in totals.items():
            # The manifest stays for as long as any file that it describes may be left.
            if not (total.kept_chunks or total.kept_blocks or tree.failed_within(namespace)):
                _remove_metadata(tree, namespace)
    chunks = sum(total.removed_chunks for total in totals.values())
    blocks = sum(total.removed_blocks for total in totals.values())
    size = sum(total.removed_bytes for total in totals.values())
    return PruneReport(tree.dry_run, blocks, size, list(totals.values()), chunks)


def _recency(file: File) -> int:
    """Returns a file's place in the order of eviction, where the lowest is evicted first.

    The high bits are the time of its last use. The low bits are the start of its hash, which breaks
    the ties that a file system with coarse times gives.
    """
    return file.used_ns << 4 * _TIE_DIGITS | int(file.path.name[:_TIE_DIGITS], 16)


def _recency_cutoff(tree: Tree, namespaces: Sequence[StoredNamespace], max_bytes: int) -> float:
    """Returns the lowest `_recency` at which the files from there upwards fit in `max_bytes`."""
    # There can be tens of millions of files, so each one's recency and size share one integer.
    packed = [
        _recency(file) << _SIZE_BITS | file.size
        for _, files in tree.visit(namespaces, "counting", tree.blocks)
        for file in files
    ]
    packed.sort(reverse=True)
    for each in packed:
        recency, size = divmod(each, 1 << _SIZE_BITS)
        if (max_bytes := max_bytes - size) < 0:
            return recency + 1
    return -math.inf


def _remove_metadata(tree: Tree, namespace: StoredNamespace) -> None:
    """Removes a namespace's manifest and policy state, and then its emptied directories."""
    for directory in namespace.directories:
        for file in tree.files(
            directory, lambda name: name in (names.MANIFEST, names.POLICY_STATE)
        ):
            tree.remove(file)
        _remove_directory(tree, directory)


def _remove_directory(tree: Tree, directory: Path) -> None:
    """Removes a directory, unless it holds a write in progress or a file that is not ours."""
    for file in tree.abandoned(directory, time.time_ns()):
        tree.remove(file)
    with tree.attempt("remove", directory):
        try:
            if not tree.dry_run:
                directory.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
