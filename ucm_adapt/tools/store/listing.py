"""`store ls`: each namespace with its model, size and age."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

from ucm_adapt import tables
from ucm_adapt.tools.output.units import age_text, size_text
from ucm_adapt.tools.store.tree import Space, Tree


@dataclass
class Entry:
    namespace: str
    model: str | None = None
    engine: str | None = None
    blocks: int = 0  # files: a block has one for each shard and cache group
    bytes: int = 0
    # Since the latest use of any block, and of the one that has gone unused longest.
    newest_age_s: float | None = None
    oldest_age_s: float | None = None


@dataclass(frozen=True)
class Listing:
    namespaces: list[Entry]

    def lines(self) -> list[str]:
        if not self.namespaces:
            return ["There are no namespaces."]
        rows = [["NAMESPACE", "BLOCKS", "SIZE", "LAST USED", "OLDEST", "ENGINE", "MODEL"]]
        for entry in self.namespaces:
            usage = str(entry.blocks), size_text(entry.bytes)
            ages = age_text(entry.newest_age_s), age_text(entry.oldest_age_s)
            rows.append([entry.namespace, *usage, *ages, entry.engine or "-", entry.model or "-"])
        blocks = sum(entry.blocks for entry in self.namespaces)
        size = sum(entry.bytes for entry in self.namespaces)
        rows.append(["total", str(blocks), size_text(size), "", "", "", ""])
        return tables.plain(rows, right_aligned=(1, 2, 3, 4)).split("\n")


def list_namespaces(tree: Tree) -> Listing:
    """The most recently used come first."""
    entries = {space.id: _described(space) for space in tree.spaces}
    for space, files in tree.visit(tree.spaces, "counting", tree.blocks):
        entry, now = entries[space.id], time.time_ns()
        entry.blocks += len(files)
        entry.bytes += sum(file.size for file in files)
        ages = [round(max(now - file.used_ns, 0) / 1e9, 3) for file in files]
        ages += [age for age in (entry.newest_age_s, entry.oldest_age_s) if age is not None]
        entry.newest_age_s, entry.oldest_age_s = min(ages, default=None), max(ages, default=None)
    return Listing(sorted(entries.values(), key=lambda e: (not e.blocks, e.newest_age_s or 0)))


def _described(space: Space) -> Entry:
    with contextlib.suppress(ValueError):  # `explain` says what is wrong with a manifest
        manifest = space.manifest()
        engine = manifest.fields.get("engine")
        return Entry(space.id, manifest.model, engine if isinstance(engine, str) else None)
    return Entry(space.id)
