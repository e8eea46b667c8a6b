"""Lets the first rank of any number start alone. Its collective calls return at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.testing._internal.distributed.fake_pg import FakeStore

from ucm_adapt.tools.doctor.model.simulation.steps import leave_out, wrap

# torch's own backend for this purpose, which opens no connection.
_BACKEND = "fake"


def run_alone() -> None:
    wrap("torch.distributed:init_process_group", _join_nobody)
    wrap("torch.distributed:new_group", lambda new, ranks=None, **_: new(ranks, backend=_BACKEND))
    wrap("torch.distributed:all_gather_object", _gather_own)
    leave_out("torch.distributed:barrier", "torch.distributed:monitored_barrier")


def _join_nobody(init: Callable[..., None], *args: object, world_size: int, **_: object) -> None:
    init(_BACKEND, store=FakeStore(), rank=0, world_size=world_size)


def _gather_own(_: object, gathered: list[Any], own: object, group: object = None) -> None:
    gathered[:] = [own] * len(gathered)
