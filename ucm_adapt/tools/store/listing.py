"""`ucm-adapt store ls`: lists each namespace with its model, size and age."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

from ucm_adapt import tables
from ucm_adapt.tools.output.units import age_text, size_text
from ucm_adapt.tools.store.tree import StoredNamespace, Tree


@dataclass
class Entry:
    """One namespace's row. The field names are the keys of the JSON output."""

    namespace: str
    model: str | None = None
    engine: str | None = None
    # The number of block files. A block has one file for each shard and cache group.
    blocks: int = 0
    bytes: int = 0
    # The seconds since the last use of the most recently and of the least recently used block.
    newest_age_s: float | None = None
    oldest_age_s: float | None = None


@dataclass(frozen=True)
class Listing:
    """The result of `store ls`."""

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
    """Counts every namespace's files. The most recently used namespace comes first."""
    entries = {namespace.id: _entry_from_manifest(namespace) for namespace in tree.namespaces}
    for namespace, files in tree.visit(tree.namespaces, "counting", tree.blocks):
        entry, now = entries[namespace.id], time.time_ns()
        entry.blocks += len(files)
        entry.bytes += sum(file.size for file in files)
        ages = [round(max(now - file.used_ns, 0) / 1e9, 3) for file in files]
        ages += [age for age in (entry.newest_age_s, entry.oldest_age_s) if age is not None]
        entry.newest_age_s, entry.oldest_age_s = min(ages, default=None), max(ages, default=None)
    return Listing(sorted(entries.values(), key=lambda e: (not e.blocks, e.newest_age_s or 0)))


def _entry_from_manifest(namespace: StoredNamespace) -> Entry:
    # An unusable manifest only leaves the model unknown here. `store explain` gives the reason.
    with contextlib.suppress(ValueError):
        manifest = namespace.manifest()
        engine = manifest.fields.get("engine")
        return Entry(namespace.id, manifest.model, engine if isinstance(engine, str) else None)
    return Entry(namespace.id)
