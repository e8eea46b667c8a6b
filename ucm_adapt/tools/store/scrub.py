"""`ucm-adapt store scrub`: verifies every file as a load would, and removes the damaged ones."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from ucm_adapt.store import Outcome, _native, names
from ucm_adapt.tools.output.units import counted, files_text, size_text
from ucm_adapt.tools.store.tree import File, Tree

# Verification reads a whole file, and can copy it. To bound the memory, files above 16 MiB are
# verified one at a time, and files above 4 GiB are not verified.
_LARGE_FILE_BYTES, _MAX_FILE_BYTES = 1 << 24, 1 << 32
_large_file_lock = threading.Lock()


@dataclass(frozen=True)
class Finding:
    """A file that is damaged or could not be verified, with the reason."""

    path: str
    reason: str


@dataclass
class ScrubReport:
    """The result of `store scrub`. The field names are the keys of the JSON output.

    A file counts as a chunk in format 2, and as a block in format 1.
    """

    dry_run: bool
    checked_blocks: int = 0
    checked_bytes: int = 0
    removed_blocks: int = 0
    removed_temporary_files: int = 0
    damaged: list[Finding] = field(default_factory=list)
    # The files that could not be judged, such as those of a newer format. They are kept.
    unverified: list[Finding] = field(default_factory=list)
    checked_chunks: int = 0
    removed_chunks: int = 0

    def lines(self) -> list[str]:
        checked = files_text(self.checked_chunks, self.checked_blocks)
        return [
            *(f"damaged: {each.path}: {each.reason}" for each in self.damaged),
            *(f"kept, but not verified: {each.path}: {each.reason}" for each in self.unverified),
            f"Checked {checked} ({size_text(self.checked_bytes)}): "
            f"{len(self.damaged)} damaged. {'Would remove' if self.dry_run else 'Removed'} "
            f"{files_text(self.removed_chunks, self.removed_blocks)} and "
            f"{counted(self.removed_temporary_files, 'abandoned temporary file')}.",
        ]

    def add(self, other: ScrubReport) -> None:
        self.checked_chunks += other.checked_chunks
        self.removed_chunks += other.removed_chunks
        self.checked_blocks += other.checked_blocks
        self.checked_bytes += other.checked_bytes
        self.removed_blocks += other.removed_blocks
        self.removed_temporary_files += other.removed_temporary_files
        self.damaged += other.damaged
        self.unverified += other.unverified


def scrub(tree: Tree, prefixes: Sequence[str]) -> ScrubReport:
    """Scrubs the namespaces that `prefixes` selects, and removes abandoned temporary files."""

    def scrub_directory(fan_out: Path) -> ScrubReport:
        report = ScrubReport(tree.dry_run)
        for file in tree.blocks(fan_out):
            lock = _large_file_lock if file.size > _LARGE_FILE_BYTES else nullcontext()
            with lock, tree.attempt("read", file.path):
                _verify_file(tree, file, report)
        report.removed_temporary_files = remove_abandoned(fan_out)
        return report

    def remove_abandoned(directory: Path) -> int:
        return sum(map(tree.remove, tree.abandoned(directory, time.time_ns())))

    total, namespaces = ScrubReport(tree.dry_run), tree.select(prefixes)
    for _, report in tree.visit(namespaces, "verifying", scrub_directory):
        total.add(report)
    # Manifests and policy state are written through temporary files too, one level up.
    for namespace in namespaces:
        total.removed_temporary_files += sum(map(remove_abandoned, namespace.directories))
    return total


def _verify_file(tree: Tree, file: File, report: ScrubReport) -> None:
    if file.size > _MAX_FILE_BYTES:
        report.unverified.append(Finding(str(file.path), "it is too large to check"))
        return
    with names.open_regular(file.path) as source:
        # Dropping the file from the page cache first makes the bytes come from storage. Dropping it
        # afterwards keeps a scrub from evicting other files' pages.
        os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        data = source.read()
        os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        name, group, shard, *owner = file.path.name.split(".")
        namespace = bytes.fromhex(file.path.parents[1].name)
        outcome, reason = _native.check_block(
            data, namespace, bytes.fromhex(name), int(group), int(shard), *map(bytes.fromhex, owner)
        )
        # A server may have found the same damage and replaced the file since it was opened here.
        # The new file must not be removed.
        is_still_damaged = outcome == Outcome.DAMAGED and os.path.samestat(
            os.fstat(source.fileno()), file.path.lstat()
        )
    is_removed = is_still_damaged and tree.remove(file)
    if owner:
        report.checked_chunks += 1
        report.removed_chunks += is_removed
    else:
        report.checked_blocks += 1
        report.removed_blocks += is_removed
    report.checked_bytes += len(data)
    if is_still_damaged:
        report.damaged.append(Finding(str(file.path), reason))
    elif outcome not in (Outcome.OK, Outcome.DAMAGED):
        report.unverified.append(Finding(str(file.path), reason))
