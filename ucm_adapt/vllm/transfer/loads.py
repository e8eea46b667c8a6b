"""A worker's loads, from the plan that asks for them until vLLM hears that they have ended."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ucm_adapt.log import logger
from ucm_adapt.store import Outcome, Task
from ucm_adapt.vllm.messages import Load, Shortfall
from ucm_adapt.vllm.transfer.layerwise import LayerwisePass
from ucm_adapt.vllm.transfer.reporting import Reporter
from ucm_adapt.vllm.transfer.shards import ShardedStore
from ucm_adapt.vllm.transfer.tasks import LoadTask, StalledCopies, cancel_all

_NO_FAILURES = {Outcome.OK, Outcome.CANCELLED}


class LoadRunner:
    """Runs the loads, and decides whether this rank can load layer by layer.

    An asynchronous load fills whole blocks while its request waits for remote KV, for as many steps
    as that takes. The layerwise loads of a step make up one `LayerwisePass`, which ends with it.

    Layerwise loading is suspended when storage has been too slow for a pass, until an asynchronous
    load succeeds. It is turned off for good when a layer has run without calling its hook.
    """

    def __init__(
        self,
        shards: ShardedStore,
        reporter: Reporter,
        stalled: StalledCopies,
        layer_order: Sequence[str],
        check_health: Callable[[], None],
    ) -> None:
        self.layerwise_pass: LayerwisePass | None = None  # That of the running forward pass.
        self._shards = shards
        self._reporter = reporter
        self._stalled = stalled
        self._layer_order = layer_order
        self._check_health = check_health
        self._asynchronous: dict[str, list[LoadTask]] = {}  # By request id, a task for each run.
        self._ended: list[tuple[Load, Shortfall]] = []
        self._ending_early: set[str] = set()  # By request id.
        self._storage_is_slow = False
        self._a_layer_skips_its_hook = False

    def start(self, loads: Sequence[Load]) -> None:
        layerwise = []
        for load in loads:
            runs = self._shards.local_runs(load)
            if not runs:
                self._end(load, {})
            elif not load.layerwise:
                self._asynchronous[load.request_id] = [
                    LoadTask(load, run, self._shards.load(load, run, tag=load)) for run in runs
                ]
            elif self._storage_is_slow or self._a_layer_skips_its_hook:
                # The scheduler planned this load before it heard that we had stopped such loads.
                self._fail(load)
            else:
                layerwise.append(load)
        if layerwise:
            self.layerwise_pass = LayerwisePass(
                self._shards, self._layer_order, layerwise, self._check_health
            )

    def cancel(self, request_id: str) -> None:
        """Cancels a request's asynchronous load. The load is still reported when it has ended."""
        cancel_all(each.task for each in self._asynchronous.get(request_id, ()))

    def end_early(self, request_id: str) -> None:
        """Cancels a load that has fallen behind. What it leaves out is no failure."""
        if request_id in self._asynchronous:
            self._ending_early.add(request_id)
            self.cancel(request_id)

    def tasks_of(self, request_id: str) -> list[tuple[Task, int]]:
        """Returns the tasks of a request's asynchronous load, each with its group."""
        return [(each.task, each.run.group) for each in self._asynchronous.get(request_id, ())]

    def tasks(self) -> list[Task]:
        """Returns the tasks of all asynchronous loads."""
        return [each.task for tasks in self._asynchronous.values() for each in tasks]

    def take_ended(self) -> list[tuple[Load, Shortfall]]:
        ended, self._ended = self._ended, []
        return ended

    def on_task_done(self, load: Load) -> None:
        """Ends an asynchronous load, if all its tasks are done."""
        tasks = self._asynchronous.get(load.request_id)
        # Several tasks of a load can finish in one step, and the first of them has then ended it.
        if not tasks or tasks[0].load is not load:
            return
        if not all(each.task.done() for each in tasks):
            return
        del self._asynchronous[load.request_id]
        self._report_stalls(tasks)
        was_ended = load.request_id in self._ending_early
        self._ending_early.discard(load.request_id)
        if was_ended and all(each.task.counts().keys() <= _NO_FAILURES for each in tasks):
            self._end_early(load, tasks)
            return
        shortfall = self._account(load, tasks)
        self._end(load, shortfall)
        if not shortfall and self._storage_is_slow and not self._a_layer_skips_its_hook:
            self._storage_is_slow = False
            self._report_layerwise(is_possible=True)

    def end_layerwise_pass(self) -> None:
        """Ends the step's layerwise loads, if it has any. Call this after the forward pass."""
        ended, self.layerwise_pass = self.layerwise_pass, None
        if ended is None:
            return
        # This is read first, because `end` cancels what is left, which would count as a timeout.
        timed_out = ended.timed_out
        skipped = ended.end()
        self._report_stalls(ended.finished_tasks)
        if skipped:
            # Such a layer may have run before its KV arrived, so no load of the pass is any good.
            logger.warning("loading whole blocks from now on: %s ran without its hook", skipped[0])
            self._a_layer_skips_its_hook = True
            for load in ended.loads:
                self._fail(load)
        else:
            if timed_out:
                logger.warning("loading whole blocks until storage keeps up: a forward pass waited")
                self._storage_is_slow = True
            # A model need not run its layers in the order in which it built them.
            self._layer_order = ended.observed_order
            for load in ended.loads:
                tasks = [each for each in ended.finished_tasks if each.load is load]
                self._end(load, self._account(load, tasks))
        if skipped or timed_out:
            self._report_layerwise(is_possible=False)

    def _account(self, load: Load, load_tasks: Sequence[LoadTask]) -> Shortfall:
        """Counts and logs each run of a load whose tasks are done, and returns the shortfall."""
        shortfall: Shortfall = {}
        for run in self._shards.local_runs(load):
            tasks = [each.task for each in load_tasks if each.run is run]
            if not tasks:  # A layerwise run is not started once another of its load has failed.
                continue
            # A layerwise run has a task for each layer. The first one that failed has the cause.
            task = next((each for each in tasks if each.prefix() < run.blocks), tasks[0])
            seconds = sum(each.elapsed() for each in tasks)
            if not self._reporter.account_for_load(load, run, task, seconds):
                shortfall[run.group] = run.use.depth + task.prefix()
        return shortfall

    def _end_early(self, load: Load, load_tasks: Sequence[LoadTask]) -> None:
        """Only vLLM is told that the load fell short, since it has no other way to end one."""
        shortfall: Shortfall = {}
        for _, run, task in load_tasks:
            self._reporter.account_for_ended_load(load, run, task)
            if task.prefix() < run.blocks:
                shortfall[run.group] = run.use.depth + task.prefix()
        self._ended.append((load, shortfall))
        self._reporter.report.loaded.append((load.request_id, {}))
        if shortfall:
            self._reporter.report.ended_early.append((load.request_id, shortfall))

    def _fail(self, load: Load) -> None:
        """Ends a load as if none of its blocks had arrived."""
        self._end(load, {run.group: run.use.depth for run in self._shards.local_runs(load)})

    def _end(self, load: Load, shortfall: Shortfall) -> None:
        self._ended.append((load, shortfall))
        self._reporter.report.loaded.append((load.request_id, shortfall))

    def _report_stalls(self, load_tasks: Iterable[LoadTask]) -> None:
        for load, run, task in load_tasks:
            if block_ids := [run.block_ids[index] for index in task.stalled()]:
                self._stalled.add(task, block_ids)
                self._reporter.report.stalled.append((load.request_id, block_ids))

    def _report_layerwise(self, *, is_possible: bool) -> None:
        self._reporter.report.layerwise.append((self._shards.rank, is_possible))
