"""The devices that torch sees, as plain data."""

from __future__ import annotations

from typing import NamedTuple, cast

from ucm_adapt.tools.doctor import child

_PATIENCE_S = 120


class Accelerator(NamedTuple):
    device: str  # as in "cuda:0"
    name: str
    memory: int
    copy_paths: tuple[str, ...]


class Hardware(NamedTuple):
    torch: str
    accelerators: tuple[Accelerator, ...]


def survey() -> Hardware:
    (hardware,) = child.results(f"{__package__}.in_child:survey", patience=_PATIENCE_S)
    return cast(Hardware, hardware)
