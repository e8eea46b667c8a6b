"""`store prune`: removes whole namespaces, or blocks in the order in which eviction would."""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ucm_adapt.store import names
from ucm_adapt.tools.output.units import counted, size_text
from ucm_adapt.tools.store.tree import File, Space, Tree

_TIE_DIGITS = 8
_SIZE_BITS = 64


@dataclass
class Share:
    namespace: str
    removed_blocks: int = 0
    removed_bytes: int = 0
    kept_blocks: int = 0
    kept_bytes: int = 0


@dataclass(frozen=True)
class Pruning:
    dry_run: bool
    removed_blocks: int
    removed_bytes: int
    namespaces: list[Share]

    def lines(self) -> list[str]:
        verb = "Would remove" if self.dry_run else "Removed"
        kept = size_text(sum(share.kept_bytes for share in self.namespaces))
        return [
            *(
                f"{share.namespace}: {share.removed_blocks} of "
                f"{counted(share.removed_blocks + share.kept_blocks, 'block')}"
                for share in self.namespaces
            ),
            f"{verb} {counted(self.removed_blocks, 'block')} ({size_text(self.removed_bytes)}), "
            f"leaving {kept} in {counted(len(self.namespaces), 'namespace')}.",
        ]


def prune(
    tree: Tree, prefixes: Sequence[str], older_than_s: float | None, max_bytes: int | None
) -> Pruning:
    """Within the namespaces that `prefixes` select. With neither limit, those go altogether."""
    spaces = tree.select(prefixes)
    whole = older_than_s is None and max_bytes is None
    # Blocks of a lower rank go.
    limit = math.inf if whole else -math.inf
    if older_than_s is not None:
        limit = (time.time_ns() - round(older_than_s * 1e9)) << 4 * _TIE_DIGITS
    if max_bytes is not None:
        limit = max(limit, _first_rank_that_fits(tree, spaces, max_bytes))

    # Each time is read afresh, so a block that has been used since the count stays.
    def prune_fan(fan: Path) -> list[tuple[int, bool]]:
        fates = [
            (file.size, _rank(file) < limit and tree.remove(file)) for file in tree.blocks(fan)
        ]
        if whole:
            _remove_directory(tree, fan)
        return fates

    shares = {space.id: Share(space.id) for space in spaces}
    for space, fates in tree.visit(spaces, "pruning", prune_fan):
        share = shares[space.id]
        for size, removed in fates:
            if removed:
                share.removed_blocks += 1
                share.removed_bytes += size
            else:
                share.kept_blocks += 1
                share.kept_bytes += size
    for space in spaces if whole else ():
        # While blocks may be left, so is what describes them.
        if not shares[space.id].kept_blocks and not tree.failed_within(space):
            for directory in space.directories:
                for file in tree.files(
                    directory, {names.MANIFEST, names.POLICY_STATE}.__contains__
                ):
                    tree.remove(file)
                _remove_directory(tree, directory)
    blocks = sum(share.removed_blocks for share in shares.values())
    size = sum(share.removed_bytes for share in shares.values())
    return Pruning(tree.dry_run, blocks, size, list(shares.values()))


def _rank(file: File) -> int:
    """By last use, and where a file system's times are coarse, by hash."""
    return file.used_ns << 4 * _TIE_DIGITS | int(file.path.name[:_TIE_DIGITS], 16)


def _first_rank_that_fits(tree: Tree, spaces: Sequence[Space], max_bytes: int) -> float:
    # One integer for each file, since there can be tens of millions.
    packed = [
        _rank(file) << _SIZE_BITS | file.size
        for _, files in tree.visit(spaces, "counting", tree.blocks)
        for file in files
    ]
    packed.sort(reverse=True)
    for each in packed:
        rank, size = divmod(each, 1 << _SIZE_BITS)
        if (max_bytes := max_bytes - size) < 0:
            return rank + 1
    return -math.inf


def _remove_directory(tree: Tree, directory: Path) -> None:
    """Unless it holds a write in progress, or a file that is not ours."""
    for file in tree.abandoned(directory, time.time_ns()):
        tree.remove(file)
    with tree.attempt("remove", directory):
        try:
            if not tree.dry_run:
                directory.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
