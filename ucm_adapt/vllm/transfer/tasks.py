"""Bookkeeping for the store's tasks that loads and saves have in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ucm_adapt.store import Task
from ucm_adapt.vllm.messages import BlockRun, Load


class LoadTask(NamedTuple):
    """One of the store's tasks for a load. It fills one run's blocks, or one layer of them."""

    load: Load
    run: BlockRun
    task: Task


class StalledCopies:
    """Remembers the tasks that have ended while a copy of theirs is stuck on the device.

    Such a copy can still write to its blocks, so vLLM must not reuse them until the copy has ended.
    """

    def __init__(self) -> None:
        self._copies: list[tuple[Task, list[int]]] = []

    def add(self, task: Task, block_ids: list[int]) -> None:
        """`block_ids` are the blocks that the task may write to. A save has none."""
        self._copies.append((task, block_ids))

    def take_ended(self) -> list[list[int]]:
        """Forgets the copies that have ended, and returns the block ids of each."""
        ended = [copy for copy in self._copies if copy[0].released()]
        for copy in ended:
            self._copies.remove(copy)
        return [block_ids for _, block_ids in ended]

    def have_all_ended(self) -> bool:
        return all(task.released() for task, _ in self._copies)


def cancel_all(tasks: Iterable[Task]) -> None:
    for task in tasks:
        task.cancel()
