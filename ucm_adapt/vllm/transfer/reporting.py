"""Collects a worker's results: its next report to the scheduler, its metrics and its log lines."""

from __future__ import annotations

from collections import Counter

from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.metrics import Metrics, StoreMeter
from ucm_adapt.metrics.accounting import TaskSummary, record_load, record_save, summarize
from ucm_adapt.store import Outcome, Task
from ucm_adapt.vllm.messages import BlockRun, Load, Report
from ucm_adapt.vllm.transfer.shards import ShardedStore


class Reporter:
    """Owns the report that is being built, and accounts for each transfer that has finished."""

    def __init__(self, shards: ShardedStore, metered: bool) -> None:
        """If `metered` is false, reports carry no metrics."""
        self.report = Report()  # `take_report` replaces this, so do not keep a reference to it.
        # How many blocks have had each outcome since start-up.
        self.load_counts: Counter[Outcome] = Counter()
        self.save_counts: Counter[Outcome] = Counter()
        self.prefetch_counts: Counter[Outcome] = Counter()
        self._shards = shards
        self._metrics = Metrics()
        self._meter = StoreMeter(shards.store, self._metrics) if metered else None
        self._warn_of_load = ThrottledWarning()
        self._warn_of_save = ThrottledWarning()

    def take_report(self) -> Report:
        """Adds the memory tier's changes and the metrics to the report, and starts a new one."""
        store = self._shards.store
        if store.config.has_memory_tier and (changes := store.cache_changes()):
            self.report.cache_changes.append((self._shards.rank, changes))
        if self._meter is not None:
            self._meter.read_if_due()
        # The snapshot is taken even if it is not sent, or the metrics' samples would pile up.
        if (snapshot := self._metrics.take()) and self._meter is not None:
            self.report.metrics.append(snapshot)
        report, self.report = self.report, Report()
        return report

    def account_for_load(self, load: Load, run: BlockRun, task: Task, seconds: float) -> bool:
        """Counts and logs one run of a load, and returns whether all its blocks arrived."""
        what = f"load{' by layer' if load.layerwise else ''} for request_id: {load.request_id}"
        summary = record_load(self._metrics, task, self._shards.block_bytes(run), seconds)
        if problem := self._account(what, run, summary, self.load_counts):
            self._warn_of_load(f"{what} fell short, so the rest is recomputed: {problem}")
        return not problem

    def account_for_ended_load(self, load: Load, run: BlockRun, task: Task) -> None:
        """Counts and logs what one run had brought when the scheduler ended its load."""
        summary = record_load(self._metrics, task, self._shards.block_bytes(run))
        what = f"load for request_id: {load.request_id}, ended early"
        self._account(what, run, summary._replace(failures={}), self.load_counts)

    def account_for_save(self, run: BlockRun, task: Task) -> None:
        summary = record_save(self._metrics, task, self._shards.block_bytes(run))
        if problem := self._account("save", run, summary, self.save_counts):
            self._warn_of_save(f"blocks were not saved: {problem}")

    def account_for_prefetch(self, run: BlockRun, task: Task) -> None:
        summary = summarize(task, self._shards.block_bytes(run))
        problem = self._account("prefetch", run, summary, self.prefetch_counts)
        if summary.failures.keys() - {Outcome.CANCELLED}:  # We cancel what nobody wants any more.
            self._warn_of_load(f"a prefetch fell short: {problem}")

    def _account(
        self, what: str, run: BlockRun, summary: TaskSummary, totals: Counter[Outcome]
    ) -> str:
        """Logs a finished transfer, adds it to `totals`, and returns what went wrong with it."""
        if summary.blocks:
            totals[Outcome.OK] += summary.blocks
        logger.debug(
            "%s, group: %d, rank: %d, %s, bandwidth: %.2f GB/s",
            *(what, run.group, self._shards.rank, summary, summary.gb_per_s),
        )
        if not summary.failures:
            return ""
        totals.update(summary.failures)
        failures = summary.describe_failures(totals=totals)
        return f"{failures}; {summary.error}" if summary.error else failures
