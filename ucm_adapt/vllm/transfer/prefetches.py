"""A worker's prefetches, which read queued requests' blocks from storage into the memory tier."""

from __future__ import annotations

from ucm_adapt.store import Task
from ucm_adapt.vllm.messages import Hint
from ucm_adapt.vllm.transfer.reporting import Reporter
from ucm_adapt.vllm.transfer.shards import ShardedStore
from ucm_adapt.vllm.transfer.tasks import cancel_all


class PrefetchRunner:
    """Tracks the running prefetches, so that those which are no longer wanted can be cancelled."""

    def __init__(self, shards: ShardedStore, reporter: Reporter) -> None:
        self._shards = shards
        self._reporter = reporter
        self._tasks: dict[str, list[tuple[Task, int]]] = {}  # By request id, each with its group.

    def start(self, hint: Hint) -> None:
        if task := self._shards.prefetch(hint):
            self._tasks.setdefault(hint.request_id, []).append((task, hint.run.group))

    def cancel(self, request_id: str) -> None:
        cancel_all(task for task, _ in self._tasks.pop(request_id, ()))

    def tasks_of(self, request_id: str) -> list[tuple[Task, int]]:
        return list(self._tasks.get(request_id, ()))

    def on_task_done(self, hint: Hint, task: Task) -> None:
        if all(other.done() for other, _ in self.tasks_of(hint.request_id)):
            self._tasks.pop(hint.request_id, None)
        self._reporter.account_for_prefetch(hint.run, task)
