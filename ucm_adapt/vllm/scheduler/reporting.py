"""Logs each request's hit, and gathers the metrics that vLLM takes to `/metrics`."""

from __future__ import annotations

from collections.abc import Sequence

from ucm_adapt.metrics import Metrics, Snapshot, StoreMeter
from ucm_adapt.metrics.hit_log import log_hits
from ucm_adapt.store import Store


class Reporting:
    """The metrics of one scheduler side. The planner adds its own and the workers' to `metrics`."""

    def __init__(
        self, is_enabled: bool, store: Store | None, earlier_siblings: Sequence[Reporting]
    ) -> None:
        """`earlier_siblings` belong to our connectors before this one in a MultiConnector.

        vLLM tells a MultiConnector's children apart only by their class. So siblings share their
        metrics, and the first of them exports for all.
        """
        self.metrics = Metrics()
        self._is_enabled = is_enabled
        self._meters: list[StoreMeter] = []
        self._is_first = True
        if not is_enabled:
            return
        for sibling in earlier_siblings:
            if sibling._is_enabled:
                self.metrics, self._meters, self._is_first = sibling.metrics, sibling._meters, False
        if store is not None:
            self._meters.append(StoreMeter(store, self.metrics))

    def record_hit(
        self, request_id: str, prompt_tokens: int, local_hit: int, loaded: int, block_tokens: int
    ) -> None:
        """Call this once for each request."""
        if self._is_first:
            self.metrics.count_prompt(prompt_tokens, local_hit, loaded, block_tokens)
        else:  # the first sibling has counted the prompt
            self.metrics.count_hit(loaded, block_tokens)
        log_hits(request_id, prompt_tokens, local_hit, loaded, block_tokens)

    def take_snapshot(self) -> Snapshot | None:
        """What has changed since the last call, or None if there is nothing for us to export."""
        if not self._is_first:
            return None
        for meter in self._meters:
            meter.read_if_due()
        snapshot = self.metrics.take()  # also when disabled, so that samples do not pile up
        return snapshot if self._is_enabled else None
