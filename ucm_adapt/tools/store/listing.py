"""`ucm-adapt store ls`: lists each namespace with its model, size and age."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

from ucm_adapt import tables
from ucm_adapt.store import names
from ucm_adapt.tools.output.units import age_text, counted, files_text, size_text
from ucm_adapt.tools.store.tree import StoredNamespace, Tree


@dataclass
class Entry:
    """One namespace's row. The field names are the keys of the JSON output."""

    namespace: str
    model: str | None = None
    engine: str | None = None
    # The number of format 1's files. A block has one file for each shard and cache group.
    blocks: int = 0
    bytes: int = 0
    # The seconds since the last use of the most recently and of the least recently used file.
    newest_age_s: float | None = None
    oldest_age_s: float | None = None

    def count(self, files: int) -> None:
        self.blocks += files

    def cells(self) -> list[str]:
        """The row's format, and its number of files."""
        return ["1", counted(self.blocks, "block")]


@dataclass
class ChunkEntry(Entry):
    """The row of a namespace in format 2, whose files are chunks."""

    format: int = 2
    chunks: int = 0  # Each shard and cache group has chunks of its own. Tails count too.
    chunk_tokens: int | None = None  # The tokens in a whole chunk.

    def count(self, files: int) -> None:
        self.chunks += files

    def cells(self) -> list[str]:
        return ["2", counted(self.chunks, "chunk")]


@dataclass(frozen=True)
class Listing:
    """The result of `store ls`."""

    namespaces: list[Entry]

    def lines(self) -> list[str]:
        if not self.namespaces:
            return ["There are no namespaces."]
        rows = [["NAMESPACE", "FORMAT", "FILES", "SIZE", "LAST USED", "OLDEST", "ENGINE", "MODEL"]]
        for entry in self.namespaces:
            usage = *entry.cells(), size_text(entry.bytes)
            ages = age_text(entry.newest_age_s), age_text(entry.oldest_age_s)
            rows.append([entry.namespace, *usage, *ages, entry.engine or "-", entry.model or "-"])
        chunks = sum(entry.chunks for entry in self.namespaces if isinstance(entry, ChunkEntry))
        blocks = sum(entry.blocks for entry in self.namespaces)
        size = sum(entry.bytes for entry in self.namespaces)
        rows.append(["total", "", files_text(chunks, blocks), size_text(size), "", "", "", ""])
        return tables.plain(rows, right_aligned=(1, 2, 3, 4, 5)).split("\n")


def list_namespaces(tree: Tree) -> Listing:
    """Counts every namespace's files. The most recently used namespace comes first."""
    entries = {namespace: _entry_from_manifest(namespace) for namespace in tree.namespaces}
    for namespace, files in tree.visit(tree.namespaces, "counting", tree.blocks):
        entry, now = entries[namespace], time.time_ns()
        entry.count(len(files))
        entry.bytes += sum(file.size for file in files)
        ages = [round(max(now - file.used_ns, 0) / 1e9, 3) for file in files]
        ages += [age for age in (entry.newest_age_s, entry.oldest_age_s) if age is not None]
        entry.newest_age_s, entry.oldest_age_s = min(ages, default=None), max(ages, default=None)
    return Listing(
        sorted(entries.values(), key=lambda e: (e.newest_age_s is None, e.newest_age_s or 0))
    )


def _entry_from_manifest(namespace: StoredNamespace) -> Entry:
    entry = (ChunkEntry if namespace.format == names.FORMAT_2 else Entry)(namespace.id)
    # An unusable manifest only leaves the model unknown here. `store explain` gives the reason.
    with contextlib.suppress(ValueError):
        manifest = namespace.manifest()
        engine, tokens = manifest.fields.get("engine"), manifest.fields.get("chunk_tokens")
        entry.model, entry.engine = manifest.model, engine if isinstance(engine, str) else None
        if isinstance(entry, ChunkEntry) and isinstance(tokens, int):
            entry.chunk_tokens = tokens
    return entry
