"""A worker's saves, from the plan that asks for them until they are written."""

from __future__ import annotations

from collections.abc import Iterable

from ucm_adapt.store import Task
from ucm_adapt.vllm.messages import Save
from ucm_adapt.vllm.transfer.reporting import Reporter
from ucm_adapt.vllm.transfer.shards import ShardedStore
from ucm_adapt.vllm.transfer.tasks import StalledCopies, cancel_all


class SaveRunner:
    """Runs the saves, and reports each of them twice.

    A save is *copied* once it no longer reads the KV cache, so that the scheduler can unpin its
    blocks. It is *saved* once the store has written it or given up, which can be much later.
    """

    def __init__(self, shards: ShardedStore, reporter: Reporter, stalled: StalledCopies) -> None:
        self._shards = shards
        self._reporter = reporter
        self._stalled = stalled
        self._tasks: dict[int, Task] = {}  # The running saves, by id.
        self._copying: set[int] = set()  # The ids of those that are not yet reported as copied.

    def start(self, save: Save) -> None:
        if task := self._shards.save(save):
            self._tasks[save.id] = task
            self._copying.add(save.id)
        else:
            # Other ranks write this save. The scheduler waits for every rank, so report success.
            self._report_at_once(save, stored_blocks=save.run.blocks)

    def drop(self, save: Save) -> None:
        """Reports a save as failed, without starting it."""
        self._report_at_once(save, stored_blocks=0)

    def cancel(self, save_ids: Iterable[int]) -> None:
        cancel_all(self._tasks[save_id] for save_id in save_ids if save_id in self._tasks)

    def tasks(self) -> list[Task]:
        return list(self._tasks.values())

    def report_copied(self) -> None:
        """Reports the saves that have stopped reading the KV cache since the last call."""
        copied = [save_id for save_id in self._copying if _is_copied(self._tasks[save_id])]
        self._copying.difference_update(copied)
        self._reporter.report.copied += copied

    def on_task_done(self, save: Save, task: Task) -> None:
        del self._tasks[save.id]
        if task.stalled():
            self._stalled.add(task, [])
        if self._shards.writes(save):
            self._reporter.report.saved.append((save.id, task.prefix()))
            self._reporter.account_for_save(save.run, task)
        else:  # It only went to the memory tier, so storage has lost nothing through this rank.
            self._reporter.report.saved.append((save.id, save.run.blocks))

    def _report_at_once(self, save: Save, stored_blocks: int) -> None:
        self._reporter.report.copied.append(save.id)
        self._reporter.report.saved.append((save.id, stored_blocks))


def _is_copied(task: Task) -> bool:
    """Whether vLLM may reuse a save's blocks.

    A task can be done but not released, if its copy has stalled. Reuse is safe even then: the copy
    only reads the blocks, and what it reads is never stored.
    """
    return task.released() or task.done()
