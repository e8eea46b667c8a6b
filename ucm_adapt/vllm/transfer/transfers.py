"""A worker's half without the engine: carries out plans, and reports what became of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.metrics import Metrics, StoreMeter
from ucm_adapt.metrics.accounting import TaskSummary, record_load, record_save, summarize
from ucm_adapt.store import Outcome, State, Task
from ucm_adapt.vllm.messages import BlockRun, Hint, Load, Plan, Report, Save, Shortfall
from ucm_adapt.vllm.transfer.layerwise import LayeredPass, Piece
from ucm_adapt.vllm.transfer.shards import Shares


class Transfers:
    def __init__(self, shares: Shares, layer_order: Sequence[str], metered: bool = True) -> None:
        self.load_counts: Counter[Outcome] = Counter()
        self.save_counts: Counter[Outcome] = Counter()
        self.prefetch_counts: Counter[Outcome] = Counter()
        self.layered: LayeredPass | None = None  # of the forward pass that is running
        self._shares = shares
        self._store = shares.store
        self._layer_order = layer_order
        self._loads: dict[str, list[Piece]] = {}
        self._prefetches: dict[str, list[Task]] = {}
        self._saves: dict[int, Task] = {}
        self._copying: set[int] = set()
        self._stalled: list[tuple[Task, list[int]]] = []  # with the blocks that each may write to
        self._ended: list[tuple[Load, Shortfall]] = []
        self._report = Report()
        self._metrics = Metrics()
        self._meter = StoreMeter(shares.store, self._metrics) if metered else None
        self._weights_replaced = False
        self._slept = False
        self._late = False  # a layerwise load was, and no load has been sound since
        self._hookless = False
        self._state = State.OK
        self._warn_of_load = ThrottledWarning()
        self._warn_of_save = ThrottledWarning()

    def start(self, plan: Plan, stream: int) -> None:
        shares = self._shares
        shares.namespace, shares.stream = plan.namespace, stream
        if self._weights_replaced:
            self._weights_replaced, shares.outdated = False, plan.namespace
            self._report.outdated.append(plan.namespace)
        if plan.clear_cache and self._store.config.has_memory_tier:
            self._store.clear_cache()
        for touch in plan.touches:
            shares.touch(touch.run)
        if plan.loads:
            self._start_loads(plan.loads)
        for save in plan.saves:
            self._start_save(save)
        self._slept = False
        for hint in plan.prefetches:
            if task := shares.prefetch(hint):
                self._prefetches.setdefault(hint.request_id, []).append(task)
        _cancel(self._saves[save_id] for save_id in plan.cancelled_saves if save_id in self._saves)

    def poll(self, finished_requests: Iterable[str]) -> list[tuple[Load, Shortfall]]:
        """The loads that have ended, well or badly, since the last call."""
        if self.layered is not None:
            self._end_pass(self.layered)
        for request_id in finished_requests:
            _cancel(piece.task for piece in self._loads.get(request_id, ()))
            _cancel(self._prefetches.pop(request_id, ()))
        self._watch_health()
        finished = self._store.finished()
        # After `finished`, so that a save is never reported as written before it is as copied.
        copied = [save_id for save_id in self._copying if _is_copied(self._saves[save_id])]
        self._copying.difference_update(copied)
        self._report.copied += copied

        for task in finished:
            if isinstance(task.tag, Load):
                self._end_load_if_done(task.tag)
            elif isinstance(task.tag, Save):
                self._end_save(task.tag, task)
            elif isinstance(task.tag, Hint):
                self._end_prefetch(task.tag, task)
        for task, block_ids in [each for each in self._stalled if each[0].released()]:
            self._stalled.remove((task, block_ids))
            self._report.stall_ended.append(block_ids)
        ended, self._ended = self._ended, []
        return ended

    def take_report(self) -> Report:
        if self._store.config.has_memory_tier and (changes := self._store.cache_changes()):
            self._report.cache_changes.append((self._shares.rank, changes))
        if self._meter is not None:
            self._meter.read_if_due()
        if (snapshot := self._metrics.take()) and self._meter is not None:
            self._report.figures.append(snapshot)
        report, self._report = self._report, Report()
        return report

    def note_adapter(self, adapter_id: int, digest: bytes) -> None:
        self._shares.adapters[adapter_id] = digest
        self._report.adapters.append((self._shares.rank, adapter_id, digest))

    def note_new_weights(self) -> None:
        """The scheduler hears of them a step late. Until then, its plans come to nothing."""
        self._weights_replaced = True
        _cancel(piece.task for pieces in self._loads.values() for piece in pieces)

    def let_go_of_memory(self) -> None:
        """Ends the copies, or waits until they stall: the KV cache is about to be unmapped."""
        self._slept = True
        loads = [piece.task for pieces in self._loads.values() for piece in pieces]
        tasks = [task for task in (*loads, *self._saves.values()) if not task.released()]
        _cancel(tasks)
        for task in tasks:
            task.wait()
        if not all(task.released() for task in (*tasks, *(task for task, _ in self._stalled))):
            logger.warning("the KV cache is given up while a stalled copy may still touch it")

    def _start_loads(self, loads: Sequence[Load]) -> None:
        layerwise = []
        for load in loads:
            runs = self._shares.own(load)
            if not runs:
                self._end_load(load, [])
            elif not load.layerwise:
                tasks = [(run, self._shares.load(load, run, tag=load)) for run in runs]
                self._loads[load.request_id] = [Piece(load, run, task) for run, task in tasks]
            elif self._late or self._hookless:  # planned before the scheduler heard
                self._give_up(load)
            else:
                layerwise.append(load)
        if layerwise:
            self.layered = LayeredPass(
                self._shares, self._layer_order, layerwise, self._watch_health
            )

    def _start_save(self, save: Save) -> None:
        # The first plan after a sleep has the saves of blocks that were computed before it.
        if not self._slept and (task := self._shares.dump(save)):
            self._saves[save.id] = task
            self._copying.add(save.id)
        else:
            self._report.copied.append(save.id)
            self._report.saved.append((save.id, 0 if self._slept else len(save.run.hashes)))

    def _watch_health(self) -> None:
        state, detail = self._store.health()  # which also drops what waits on a stalled mount
        if state is State.STALLED and self._state is not State.STALLED:
            logger.warning("%s; requests go on without it", detail)
        elif state is not State.STALLED and self._state is State.STALLED:
            logger.info("storage is back")
        self._state = state

    def _end_pass(self, layered: LayeredPass) -> None:
        self.layered, late = None, layered.late
        if unasked := layered.end():
            logger.warning("loading whole blocks from now on: %s ran without its hook", unasked[0])
            self._hookless = True
        elif late:
            logger.warning("loading whole blocks until storage keeps up: a forward pass waited")
            self._late = True
        if not unasked:  # a model need not run its layers in the order in which it built them
            self._layer_order = layered.asked
        self._report_stalls(layered.pieces)
        for load in layered.loads:
            if unasked:
                self._give_up(load)
            else:
                self._end_load(load, [piece for piece in layered.pieces if piece.load is load])
        if unasked or late:
            self._report.layerwise.append((self._shares.rank, False))

    def _end_load_if_done(self, load: Load) -> None:
        pieces = self._loads.get(load.request_id)
        if pieces and pieces[0].load is load and all(piece.task.done() for piece in pieces):
            del self._loads[load.request_id]
            self._report_stalls(pieces)
            if self._end_load(load, pieces) and self._late and not self._hookless:
                self._late = False
                self._report.layerwise.append((self._shares.rank, True))

    def _report_stalls(self, pieces: Iterable[Piece]) -> None:
        for load, run, task in pieces:
            if block_ids := [run.block_ids[index] for index in task.stalled()]:
                self._stalled.append((task, block_ids))
                self._report.stalled.append((load.request_id, block_ids))

    def _end_load(self, load: Load, pieces: Sequence[Piece]) -> bool:
        """Returns whether it was sound."""
        shortfall: Shortfall = {}
        what = f"load{' by layer' * load.layerwise} for request_id: {load.request_id}"
        for run in self._shares.own(load):
            tasks = [piece.task for piece in pieces if piece.run is run]
            if not tasks:  # its turn came after another run had failed
                continue
            # Of a run's layers, the first to fall short has the cause.
            worst = next((task for task in tasks if task.prefix() < len(run.hashes)), tasks[0])
            seconds = sum(task.elapsed() for task in tasks)
            summary = record_load(self._metrics, worst, self._shares.block_bytes(run), seconds)
            if problem := self._account(what, run, summary, self.load_counts):
                shortfall[run.group] = run.use.depth + worst.prefix()
                self._warn_of_load(f"{what} fell short, so the rest is recomputed: {problem}")
        self._announce(load, shortfall)
        return not shortfall

    def _give_up(self, load: Load) -> None:
        self._announce(load, {run.group: run.use.depth for run in self._shares.own(load)})

    def _announce(self, load: Load, shortfall: Shortfall) -> None:
        self._ended.append((load, shortfall))
        self._report.loaded.append((load.request_id, shortfall))

    def _end_prefetch(self, hint: Hint, task: Task) -> None:
        if all(each.done() for each in self._prefetches.get(hint.request_id, ())):
            self._prefetches.pop(hint.request_id, None)
        summary = summarize(task, self._shares.block_bytes(hint.run))
        if problem := self._account("prefetch", hint.run, summary, self.prefetch_counts):
            self._warn_of_load(f"a prefetch fell short: {problem}")

    def _end_save(self, save: Save, task: Task) -> None:
        del self._saves[save.id]
        if task.stalled():
            self._stalled.append((task, []))
        self._report.saved.append((save.id, task.prefix()))
        summary = record_save(self._metrics, task, self._shares.block_bytes(save.run))
        if problem := self._account("save", save.run, summary, self.save_counts):
            self._warn_of_save(f"blocks were not saved: {problem}")

    def _account(
        self, what: str, run: BlockRun, summary: TaskSummary, totals: Counter[Outcome]
    ) -> str:
        """Logs a finished transfer, adds it to `totals`, and returns what went wrong with it."""
        totals += Counter({Outcome.OK: summary.blocks, **summary.failures})
        logger.debug(
            "%s, group: %d, rank: %d, %s, bandwidth: %.2f GB/s",
            *(what, run.group, self._shares.rank, summary, summary.gb_per_s),
        )
        failures = summary.describe_failures(totals=totals)
        return f"{failures}; {summary.error}" if failures and summary.error else failures


def _is_copied(save: Task) -> bool:
    """A stalled copy only reads the blocks, and what it reads is never stored."""
    return save.released() or save.done()


def _cancel(tasks: Iterable[Task]) -> None:
    for task in tasks:
        task.cancel()
