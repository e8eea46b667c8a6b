"""Tells the operator the two rates, and whether storage is too slow to pay."""

from __future__ import annotations

import time
from collections.abc import Callable

from ucm_adapt.log import logger
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.rates.choice import MARGIN
from ucm_adapt.vllm.planner.rates.link import Link
from ucm_adapt.vllm.planner.rates.prefill_rate import PrefillRate

# The rates are those for a hit of this length, since both depend on the length.
REFERENCE_TOKENS = 8192
_INTERVAL_S = 0.25


class RateReport:
    """Keeps the gauges up to date, and warns the first time that storage does not pay."""

    def __init__(
        self,
        groups: Groups,
        prefill: PrefillRate,
        link: Link,
        metrics: Metrics,
        always_loads: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._blocks = {group.index: len(group.needed_blocks(REFERENCE_TOKENS)) for group in groups}
        self._prefill = prefill
        self._link = link
        self._metrics = metrics
        self._always_loads = always_loads
        self._clock = clock
        self._source = str(id(self))  # keeps a MultiConnector's children apart
        self._due = 0.0
        self._has_warned = False

    def update(self) -> None:
        """This is cheap enough to call in every step."""
        if (now := self._clock()) < self._due:
            return
        self._due = now + _INTERVAL_S
        load = self._link.cost(self._blocks)
        compute_s = self._prefill.seconds(0, REFERENCE_TOKENS) if self._prefill.is_known else 0
        is_too_slow = 0 < MARGIN * compute_s < load.at_best
        self._metrics.set(catalogue.TOO_SLOW, self._source, int(is_too_slow))
        for gauge, seconds in (
            (catalogue.LOAD_RATE, load.likely),
            (catalogue.PREFILL_RATE, compute_s),
        ):
            if seconds:
                self._metrics.set(gauge, self._source, round(REFERENCE_TOKENS / seconds))
        if is_too_slow and not self._has_warned:
            self._has_warned = True
            self._warn(REFERENCE_TOKENS / load.likely, REFERENCE_TOKENS / compute_s)

    def _warn(self, load_rate: float, prefill_rate: float) -> None:
        if self._always_loads:
            result = "load_policy is always, so hits are slower than misses"
        else:
            result = "hits are computed where that is sooner, unless you set load_policy: always"
        logger.warning(
            "storage is too slow to pay: it loads %.0f tokens a second, and the engine prefills "
            "%.0f; %s. From now on, ucm:storage_too_slow shows whether this lasts",
            *(load_rate, prefill_rate, result),
        )
