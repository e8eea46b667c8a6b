"""Gives the scheduler side its namespace, once the workers have described their ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm_adapt.config import Settings
from ucm_adapt.namespace.fields import Fields
from ucm_adapt.namespace.selection import NamespaceSelector
from ucm_adapt.vllm.namespace.equivalence import normalize
from ucm_adapt.vllm.namespace.fields import namespace_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def select_namespace(
    config: VllmConfig,
    settings: Settings,
    block_tokens: int,
    ranks: Sequence[Fields],
    private: bool = False,
) -> bytes:
    """Returns the id of the namespace that the server shares, or of a new `private` one."""
    store = settings.store
    places = [store.master_server_address, ":".join(store.storage_backends)]
    place = " and ".join(filter(None, places)) or "memory"
    own = namespace_of(config, block_tokens, ranks, settings.cache_namespace)
    selector = NamespaceSelector(store, own, f" in {place}, by {store.store_pipeline}")
    namespace = selector.go_private() if private else selector.start(normalize)
    return namespace.id
