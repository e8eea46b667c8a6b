"""Makes a file system call in each storage directory, without waiting long for a stuck mount."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

from ucm_adapt.log import logger
from ucm_adapt.store.options import StoreConfig

_NOT_ANSWERING = "%s is not answering; requests will miss until it does"

_Result = TypeVar("_Result")


def call_on_roots(
    config: StoreConfig,
    call: Callable[[str], _Result],
    roots: Sequence[str] = (),
    late_warning: str = _NOT_ANSWERING,
) -> Iterator[tuple[str, futures.Future[_Result]]]:
    """Run `call(root)` for all `roots` at once. They default to `storage_backends`.

    Yields each root whose call ended within `health_check_timeout_s`, with a future that holds the
    result or the `OSError`. Any other root is logged with `late_warning` and skipped, so that a
    stuck mount gives a degraded start and not a hung one.
    """

    def run(root: str, future: futures.Future[_Result]) -> None:
        try:
            future.set_result(call(root))
        except OSError as error:
            future.set_exception(error)

    calls = {root: futures.Future[_Result]() for root in roots or config.storage_backends}
    for root, future in calls.items():
        # A ThreadPoolExecutor would join a stuck thread at exit, and the process would never end.
        threading.Thread(target=run, args=(root, future), daemon=True).start()
    futures.wait(calls.values(), config.store_health.health_check_timeout_s)
    for root, future in calls.items():
        if future.done():
            yield root, future
        else:
            logger.warning(late_warning, root)
