"""Finds the draft models of speculative decoding, whose KV is cached with the model's."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm


def uses_draft_model(algorithm: SpeculativeAlgorithm) -> bool:
    return not algorithm.is_none() and not algorithm.is_ngram()


def draft_runners(scheduler: Scheduler) -> tuple[ModelRunner, ...]:
    """Returns the runners of the drafts that have KV of their own on this rank."""
    worker: BaseSpecWorker | None = scheduler.draft_worker
    if worker is None or not uses_draft_model(scheduler.spec_algorithm):
        return ()
    return tuple(worker._draft_model_runners())
