"""`store scrub`: verifies every block with the code that a load uses, and removes the damaged."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from ucm_adapt.store import Outcome, _native, names
from ucm_adapt.tools.output.units import counted, size_text
from ucm_adapt.tools.store.tree import File, Tree

# A file is read whole and then copied, so large ones take turns.
_LARGE_FILE, _LARGEST_FILE = 1 << 24, 1 << 32
_large_turn = threading.Lock()


@dataclass(frozen=True)
class Finding:
    path: str
    reason: str


@dataclass
class Scrub:
    dry_run: bool
    checked_blocks: int = 0
    checked_bytes: int = 0
    removed_blocks: int = 0
    removed_temporary_files: int = 0
    damaged: list[Finding] = field(default_factory=list)
    unverified: list[Finding] = field(default_factory=list)  # such as a newer format's, and kept

    def lines(self) -> list[str]:
        return [
            *(f"damaged: {each.path}: {each.reason}" for each in self.damaged),
            *(f"kept, but not verified: {each.path}: {each.reason}" for each in self.unverified),
            f"Checked {counted(self.checked_blocks, 'block')} ({size_text(self.checked_bytes)}): "
            f"{len(self.damaged)} damaged. {'Would remove' if self.dry_run else 'Removed'} "
            f"{counted(self.removed_blocks, 'block')} and "
            f"{counted(self.removed_temporary_files, 'abandoned temporary file')}.",
        ]

    def add(self, other: Scrub) -> None:
        self.checked_blocks += other.checked_blocks
        self.checked_bytes += other.checked_bytes
        self.removed_blocks += other.removed_blocks
        self.removed_temporary_files += other.removed_temporary_files
        self.damaged += other.damaged
        self.unverified += other.unverified


def scrub(tree: Tree, prefixes: Sequence[str]) -> Scrub:
    def scrub_fan(fan: Path) -> Scrub:
        found = Scrub(tree.dry_run)
        for file in tree.blocks(fan):
            turn = _large_turn if file.size > _LARGE_FILE else nullcontext()
            with turn, tree.attempt("read", file.path):
                _check(tree, file, found)
        found.removed_temporary_files = remove_abandoned(fan)
        return found

    def remove_abandoned(directory: Path) -> int:
        return sum(map(tree.remove, tree.abandoned(directory, time.time_ns())))

    total, spaces = Scrub(tree.dry_run), tree.select(prefixes)
    for _, found in tree.visit(spaces, "verifying", scrub_fan):
        total.add(found)
    for space in spaces:  # where manifests and lessons are written
        total.removed_temporary_files += sum(map(remove_abandoned, space.directories))
    return total


def _check(tree: Tree, file: File, found: Scrub) -> None:
    if file.size > _LARGEST_FILE:
        found.unverified.append(Finding(str(file.path), "it is too large to check"))
        return
    with names.open_regular(file.path) as source:
        # So that the bytes come from storage, and do not then crowd others out of memory.
        os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        data = source.read()
        os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        block, group, shard = file.path.name.split(".")
        namespace = bytes.fromhex(file.path.parents[1].name)
        outcome, reason = _native.check_block(
            data, namespace, bytes.fromhex(block), int(group), int(shard)
        )
        # A server may have met the damage too, and saved the block afresh.
        is_current = outcome == Outcome.DAMAGED and os.path.samestat(
            os.fstat(source.fileno()), file.path.lstat()
        )
    found.checked_blocks += 1
    found.checked_bytes += len(data)
    if is_current:
        found.damaged.append(Finding(str(file.path), reason))
        found.removed_blocks += tree.remove(file)
    elif outcome == Outcome.FAILED:
        found.unverified.append(Finding(str(file.path), reason))
