"""Carries out the scheduler's plans on one worker, and reports the results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ucm_adapt.log import logger
from ucm_adapt.store import State
from ucm_adapt.vllm.messages import Hint, Load, Plan, Report, Save, Shortfall
from ucm_adapt.vllm.transfer.layerwise import LayerwisePass
from ucm_adapt.vllm.transfer.link_meter import LinkMeter
from ucm_adapt.vllm.transfer.loads import LoadRunner
from ucm_adapt.vllm.transfer.prefetches import PrefetchRunner
from ucm_adapt.vllm.transfer.reporting import Reporter
from ucm_adapt.vllm.transfer.saves import SaveRunner
from ucm_adapt.vllm.transfer.shards import ShardedStore
from ucm_adapt.vllm.transfer.tasks import StalledCopies, cancel_all


class Transfers:
    """All of one worker's loads, saves and prefetches.

    In each step, the worker side calls `start`, and after the forward pass `poll` and
    `take_report`. The store's own threads do the I/O in between, and across steps.
    """

    def __init__(
        self, shards: ShardedStore, layer_order: Sequence[str], metered: bool = True
    ) -> None:
        """`layer_order` has the rank's layers in the order in which they are expected to run."""
        self._shards = shards
        self._store = shards.store
        self._reporter = reporter = Reporter(shards, metered)
        self._stalled = StalledCopies()
        self._loads = LoadRunner(shards, reporter, self._stalled, layer_order, self._check_health)
        self._saves = SaveRunner(shards, reporter, self._stalled)
        self._prefetches = PrefetchRunner(shards, reporter)
        self._link = _link_meter(shards)
        # How many blocks have had each outcome since start-up. The reporter updates these.
        self.load_counts = reporter.load_counts
        self.save_counts = reporter.save_counts
        self.prefetch_counts = reporter.prefetch_counts
        self._storage_state = State.OK
        # Each of these says what has happened since the last plan.
        self._weights_replaced = False
        self._slept = False

    @property
    def layerwise_pass(self) -> LayerwisePass | None:
        """The layerwise loads of the running forward pass, if it has any."""
        return self._loads.layerwise_pass

    def start(self, plan: Plan, stream: int) -> None:
        """Starts a step's work. `stream` is the handle of the engine's compute stream."""
        shards = self._shards
        shards.namespace, shards.stream = plan.namespace, stream
        shards.format_1_namespace = plan.format_1_namespace or plan.namespace
        self._store.resume_policy(plan.namespace, plan.format_1_namespace)
        if self._weights_replaced:
            self._weights_replaced = False
            shards.outdated_namespace = plan.namespace
            self._reporter.report.outdated.append(plan.namespace)
        if plan.clear_cache and self._store.config.has_memory_tier:
            self._store.clear_cache()
        for touch in plan.touches:
            shards.touch(touch.run)
        self._link.on_plan()
        if plan.loads:
            self._loads.start(plan.loads)
        for save in plan.saves:
            if self._slept:  # The blocks were computed before the sleep, which discarded their KV.
                self._saves.drop(save)
            else:
                self._saves.start(save)
        self._slept = False
        for hint in plan.prefetches:
            self._prefetches.start(hint)
        for read in plan.reads:
            runner = self._prefetches if read.is_prefetch else self._loads
            self._link.add(read, runner.tasks_of(read.request_id))
        # A load that has just started may share a prefetch's reads, which then go on.
        for request_id in plan.cancelled_prefetches:
            self._prefetches.cancel(request_id)
        for request_id in plan.ended_loads:
            self._loads.end_early(request_id)
        if plan.cancelled_saves:
            self._saves.cancel(plan.cancelled_saves)

    def poll(self, finished_requests: Iterable[str]) -> list[tuple[Load, Shortfall]]:
        """Collects finished work, and returns each load that has ended since the last call.

        A load's shortfall is empty if it succeeded. The loads and prefetches of
        `finished_requests` are cancelled, but their saves go on.
        """
        self._loads.end_layerwise_pass()
        for request_id in finished_requests:
            self._loads.cancel(request_id)
            self._prefetches.cancel(request_id)
        self._check_health()
        finished = self._store.finished()
        # This comes after `finished`, so that a save is never reported as saved before as copied.
        self._saves.report_copied()
        for task in finished:
            if isinstance(task.tag, Load):
                self._loads.on_task_done(task.tag)
            elif isinstance(task.tag, Save):
                self._saves.on_task_done(task.tag, task)
            elif isinstance(task.tag, Hint):
                self._prefetches.on_task_done(task.tag, task)
        self._reporter.report.stall_ended += self._stalled.take_ended()
        return self._loads.take_ended()

    def take_report(self) -> Report:
        """Returns what the scheduler has to hear of all that happened since the last report."""
        if (reading := self._link.take_reading()) is not None:
            self._reporter.report.link.append(reading)
        return self._reporter.take_report()

    def on_lora_loaded(self, lora_id: int, digest: bytes) -> None:
        """Records which weights a LoRA id stands for from now on, and tells the scheduler."""
        self._shards.lora_digests[lora_id] = digest
        self._reporter.report.adapters.append((self._shards.rank, lora_id, digest))

    def on_weights_replaced(self) -> None:
        """Cancels the running loads, and has the next plan's namespace marked as outdated.

        The scheduler hears of the new weights a step late. Until it has moved to another namespace,
        the loads and saves that it plans fail without copying anything.
        """
        self._weights_replaced = True
        cancel_all(self._loads.tasks())

    def before_sleep(self) -> None:
        """Cancels the copies and waits until each has ended or stalled: the KV is to be unmapped.

        A save that has already been copied out of the KV cache goes on.
        """
        self._slept = True
        running = [*self._loads.tasks(), *self._saves.tasks()]
        copying = [task for task in running if not task.released()]
        cancel_all(copying)
        for task in copying:
            task.wait()
        if not (all(task.released() for task in copying) and self._stalled.have_all_ended()):
            logger.warning("the KV cache is given up while a stalled copy may still touch it")

    def _check_health(self) -> None:
        """Logs when storage stalls or recovers. `health` also drops work that waits on a stall."""
        state, detail = self._store.health()
        if state is State.STALLED and self._storage_state is not State.STALLED:
            logger.warning("%s; requests go on without it", detail)
        elif state is not State.STALLED and self._storage_state is State.STALLED:
            logger.info("storage is back")
        self._storage_state = state


def _link_meter(shards: ShardedStore) -> LinkMeter:
    def served_bytes() -> int:
        stages = shards.store.stats()
        return sum(stats.loaded_bytes for name, stats in stages.items() if name != "cache")

    memories = {group: shard.memory for group, shard in shards.by_group.items()}
    block_bytes = {group: sum(memory.part_sizes) for group, memory in memories.items()}
    chunk_bytes = max(
        (memories[g].chunk_blocks * size for g, size in block_bytes.items()), default=1
    )
    in_flight_bytes = shards.store.config.posix_data_trans_concurrency * chunk_bytes
    return LinkMeter(shards.rank, block_bytes, in_flight_bytes, served_bytes)
