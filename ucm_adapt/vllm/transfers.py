"""A worker's half without the engine: carries out plans, and reports what became of them."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable

from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.store import Memory, Outcome, Partition, State, Store, Task
from ucm_adapt.vllm.messages import Hint, Load, Plan, Report, Save

_instances: weakref.WeakSet[Transfers] = weakref.WeakSet()


def retire_all() -> None:
    """This process's weights are about to change, so its namespace no longer describes them."""
    for transfers in _instances:
        transfers.retire()


class Transfers:
    def __init__(self, store: Store, memory: Memory, shard: int) -> None:
        self.load_counts: Counter[Outcome] = Counter()
        self.save_counts: Counter[Outcome] = Counter()
        self.prefetch_counts: Counter[Outcome] = Counter()
        self._store = store
        self._memory = memory
        self._shard = shard
        self._loads: dict[str, Task] = {}
        self._prefetches: dict[str, Task] = {}
        self._saves: dict[int, Task] = {}
        self._copying: set[int] = set()
        self._bad_blocks: set[int] = set()
        self._report = Report()
        self._retired = False
        self._state = State.OK
        self._warn_of_load = ThrottledWarning()
        self._warn_of_save = ThrottledWarning()
        _instances.add(self)

    def start(self, plan: Plan, stream: int) -> None:
        """`stream` has the engine's compute, which may still be writing to the plan's blocks."""
        partition = Partition(plan.namespace, shard=self._shard)
        # The scheduler hears of new weights a step late. Until then, its plans expire unstarted.
        timeout = 0 if self._retired else None
        if plan.clear_cache and self._store.config.caches:
            self._store.clear_cache()
        for touch in plan.touches:
            self._store.touch(partition, touch.hashes, touch.use)
        for load in plan.loads:
            self._loads[load.request_id] = self._store.load(
                partition,
                load.hashes,
                self._memory,
                load.block_ids,
                stream=stream,
                timeout=timeout,
                use=load.use,
                tag=load,
            )
        for save in plan.saves:
            self._copying.add(save.id)
            self._saves[save.id] = self._store.dump(
                partition,
                save.hashes,
                self._memory,
                save.block_ids,
                stream=stream,
                timeout=timeout,
                use=save.use,
                tag=save,
            )
        for hint in plan.prefetches:
            self._prefetches[hint.request_id] = self._store.prefetch(
                partition, hint.hashes, self._memory, use=hint.use, tag=hint
            )
        _cancel(self._saves.get(save_id) for save_id in plan.cancelled_saves)

    def poll(self, finished_requests: Iterable[str]) -> set[str]:
        """The requests whose loads have ended, well or badly, since the last call."""
        for request_id in finished_requests:
            _cancel([self._loads.get(request_id), self._prefetches.get(request_id)])
        self._watch_health()
        finished = self._store.finished()
        # After `finished`, so that a save is never reported as written before it is as copied.
        copied = [save_id for save_id in self._copying if self._saves[save_id].released()]
        self._copying.difference_update(copied)
        self._report.copied += copied

        ended = set()
        for task in finished:
            if isinstance(task.tag, Load):
                self._end_load(task.tag, task)
                ended.add(task.tag.request_id)
            elif isinstance(task.tag, Save):
                self._end_save(task.tag, task)
            elif isinstance(task.tag, Hint):
                self._end_prefetch(task.tag, task)
        return ended

    def take_bad_blocks(self) -> set[int]:
        """The blocks that the ended loads did not fill, which the engine has to compute."""
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def take_report(self) -> Report:
        if self._store.config.caches and (changes := self._store.cache_changes()):
            self._report.cache_changes.append((self._shard, changes))
        report, self._report = self._report, Report()
        return report

    def retire(self) -> None:
        self._retired = self._report.weights_replaced = True
        _cancel(self._loads.values())

    def _watch_health(self) -> None:
        state, detail = self._store.health()  # which also drops what waits on a stalled mount
        if state is State.STALLED and self._state is not State.STALLED:
            logger.warning("%s; requests go on without it", detail)
        elif state is not State.STALLED and self._state is State.STALLED:
            logger.info("storage is back")
        self._state = state

    def _end_load(self, load: Load, task: Task) -> None:
        del self._loads[load.request_id]
        good = task.prefix()
        self._bad_blocks.update(load.block_ids[good:])
        self._report.loaded.append((load.request_id, good))
        what = f"load for request_id: {load.request_id}"
        if problem := self._account(what, task, self.load_counts):
            self._warn_of_load(f"{what} fell short, so the rest is recomputed: {problem}")

    def _end_prefetch(self, hint: Hint, task: Task) -> None:
        self._prefetches.pop(hint.request_id, None)
        if problem := self._account("prefetch", task, self.prefetch_counts):
            self._warn_of_load(f"a prefetch fell short: {problem}")

    def _end_save(self, save: Save, task: Task) -> None:
        del self._saves[save.id]
        self._report.saved.append((save.id, task.prefix()))
        if problem := self._account("save", task, self.save_counts):
            self._warn_of_save(f"blocks were not saved: {problem}")

    def _account(self, what: str, task: Task, totals: Counter[Outcome]) -> str:
        """Count and log a finished transfer. Returns what went wrong with it, if anything."""
        counts = task.counts()
        totals.update(counts)
        good = counts.pop(Outcome.OK, 0)
        size, seconds = good * sum(self._memory.part_sizes), max(task.elapsed(), 1e-9)
        logger.debug(
            "%s, shard: %d, blocks: %d, bytes: %d, time: %.2f ms, bandwidth: %.2f GB/s",
            *(what, self._shard, good, size, seconds * 1e3, size / seconds / 1e9),
        )
        kinds = [f"{n} {kind.name.lower()} ({totals[kind]} so far)" for kind, n in counts.items()]
        return "; ".join(filter(None, [", ".join(kinds), task.error()]))


def _cancel(tasks: Iterable[Task | None]) -> None:
    for task in tasks:
        if task is not None:
            task.cancel()
