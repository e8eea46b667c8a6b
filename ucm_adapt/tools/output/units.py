"""Formats sizes, ages and counts for people to read."""

from __future__ import annotations

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_BYTES = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}


def size_text(size: int) -> str:
    """Formats bytes in the largest unit that fits: 1536 is `1.5 KiB`."""
    for unit, unit_bytes in _BYTES.items():
        if size >= unit_bytes:
            return f"{size / unit_bytes:.1f} {unit}"
    return f"{size} B"


def age_text(seconds: float | None) -> str:
    """Formats seconds in the largest unit that fits twice: 90 is `90s`, and 150 is `2m`."""
    if seconds is None:
        return "-"
    for unit, unit_seconds in _SECONDS.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds:.0f}{unit}"
    return "0s"


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun: `1 block`, `2 blocks`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def files_text(chunks: int, blocks: int) -> str:
    """Counts format 2's files and format 1's: `2 chunks`, or `2 chunks and 1 block`."""
    counts = [counted(n, noun) for n, noun in ((chunks, "chunk"), (blocks, "block")) if n]
    return " and ".join(counts) or "0 files"
