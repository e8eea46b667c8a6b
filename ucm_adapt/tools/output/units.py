"""Sizes, ages and counts as people read them."""

from __future__ import annotations

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_BYTES = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}


def size_text(size: int) -> str:
    scaled = (f"{size / step:.1f} {unit}" for unit, step in _BYTES.items() if size >= step)
    return next(scaled, f"{size} B")


def age_text(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scaled = (
        f"{seconds // step:.0f}{unit}" for unit, step in _SECONDS.items() if seconds >= 2 * step
    )
    return next(scaled, "0s")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
