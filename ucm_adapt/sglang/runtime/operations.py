"""Finds the HiCache operation on whose behalf SGLang is calling the backend, and its plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias
from weakref import WeakKeyDictionary

from sglang.srt.managers.cache_controller import StorageOperation

from ucm_adapt.call_stack import enclosing
from ucm_adapt.sglang.storage.backup import Backup
from ucm_adapt.sglang.storage.pages import Pages
from ucm_adapt.sglang.storage.prefetch import Prefetch

# What a prefetch reads, or a backup writes. A backup that cannot form chunks writes single pages.
Plan: TypeAlias = Prefetch | Backup | Pages


def current_operation() -> StorageOperation | None:
    """Returns the lookup, prefetch or backup that this storage thread is working on.

    SGLang passes a backend only the operation's page hashes and host indices. A patch cannot supply
    the rest, because a server without the patches needs the operation too. So the operation is
    found on the call stack, by its type: SGLang is free to rename the variable that holds it.
    """
    return enclosing(StorageOperation, name=None)


class Plans:
    """Carries a plan for each operation from the scheduler's thread to SGLang's storage threads.

    SGLang creates an operation and queues it in one call, and a storage thread may take it at once.
    So the plan is made as the operation is created. Without the patches, no operation has a plan.
    """

    def __init__(self) -> None:
        self._plans: WeakKeyDictionary[StorageOperation, Plan] = WeakKeyDictionary()
        self._make: Callable[[StorageOperation], Plan] | None = None

    @contextmanager
    def planning(self, make: Callable[[StorageOperation], Plan]) -> Iterator[None]:
        """Has `make` plan each operation that is created within this span."""
        outer, self._make = self._make, make
        try:
            yield
        finally:
            self._make = outer

    def operation_created(self, operation: StorageOperation) -> None:
        if self._make is not None:
            self._plans[operation] = self._make(operation)

    def of(self, operation: StorageOperation | None) -> Plan | None:
        return None if operation is None else self._plans.get(operation)
