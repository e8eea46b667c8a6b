"""The connector halves in this process, for the patches to tell what vLLM's API does not."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ucm_adapt.vllm.scheduler.side import SchedulerSide
    from ucm_adapt.vllm.worker.side import WorkerSide

# Each joins once it has shaken hands, and leaves when it is shut down.
schedulers: weakref.WeakSet[SchedulerSide] = weakref.WeakSet()
workers: weakref.WeakSet[WorkerSide] = weakref.WeakSet()
