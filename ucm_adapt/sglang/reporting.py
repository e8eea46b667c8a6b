"""Exports the metrics, and completes the lines of a trace.

SGLang calls a backend neither at each step nor when a request ends, so a thread polls for both.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.config import Settings
from ucm_adapt.keys import Chain
from ucm_adapt.metrics import Exporter
from ucm_adapt.sglang.storage.pages import Pages
from ucm_adapt.traces import BLOCK_TOKENS, Line, open_recorder

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req

LABELS = ("model_name", "worker_id")
_INTERVAL_S = 0.5


class _Traced(NamedTuple):
    """A request whose line in the trace still lacks the length of its output."""

    line: Line
    request: weakref.ref[Req]
    output: Sized  # the request's `output_ids`, which we can read after the request is freed


class Reporter:
    """Owns the polling thread of one rank."""

    def __init__(
        self, pages: Pages, settings: Settings, labels: Sequence[object] | None, traces: bool
    ) -> None:
        """`labels` has a value for each of `LABELS`, or is None if the server has no `/metrics`.

        `traces` says whether this rank is the one that records traces, if the settings ask for any.
        """
        self._pages = pages
        self._labels = labels or ()
        self._exporter = Exporter(LABELS) if labels and settings.enable_metrics else None
        if self._exporter:
            self._exporter.announce(self._labels)
        self._recorder = open_recorder(settings) if traces else None
        self._traced: deque[_Traced] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ucm-report", daemon=True)
        self._thread.start()

    def trace(self, request: Req) -> None:
        """Starts the request's line in the trace, if one is being recorded."""
        if self._recorder is not None:
            salt = ascii((request.extra_key, request.cache_salt))
            chain = Chain(self._pages.namespace, BLOCK_TOKENS, salt)
            line = self._recorder.begin(chain, request.origin_input_ids[:])
            self._traced.append(_Traced(line, weakref.ref(request), request.output_ids))

    def close(self, timeout: float) -> None:
        self._closing.set()
        self._thread.join(timeout)
        if self._recorder is not None:
            self._recorder.close(timeout)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_INTERVAL_S)
            # The snapshot is taken even without an exporter, or its samples would pile up.
            if (snapshot := self._pages.take_snapshot()) and self._exporter:
                self._exporter.export(snapshot, self._labels)
            self._complete_trace_lines()

    def _complete_trace_lines(self) -> None:
        for _ in range(len(self._traced)):
            traced = self._traced.popleft()
            request = traced.request()
            if request is None or request.finished():
                traced.line.output_length = len(request.output_ids if request else traced.output)
            else:
                self._traced.append(traced)
