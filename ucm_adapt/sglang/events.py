"""The backends that are open in this process. With none, the patches change nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakSet

if TYPE_CHECKING:
    from ucm_adapt.sglang.backend import UnifiedCacheStore

backends: WeakSet[UnifiedCacheStore] = WeakSet()
