"""Gives the scheduler side its namespace, once the workers have described their ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm_adapt.config import Settings
from ucm_adapt.namespace.fields import Fields
from ucm_adapt.namespace.selection import NamespaceSelector, Selection
from ucm_adapt.vllm.namespace.equivalence import normalize
from ucm_adapt.vllm.namespace.fields import manifest_notes, server_fields

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def select_shared(
    config: VllmConfig,
    settings: Settings,
    block_tokens: int,
    chunk_tokens: int,
    ranks: Sequence[Fields],
) -> Selection:
    """Returns the namespaces that the server shares with others. The call can wait for storage.

    `block_tokens` is the hash block size, and `chunk_tokens` the size of a whole chunk.
    """
    selector = NamespaceSelector(settings.store, _log_suffix(settings))
    fields = server_fields(config, block_tokens, ranks, settings.cache_namespace)
    selection = selector.choose(fields, normalize, chunk_tokens, **manifest_notes(config))
    selector.publish(selection)
    selector.announce(selection)
    return selection


def select_private(settings: Settings) -> Selection:
    """Returns a new namespace for a server that must stop sharing. It has no format-1 source."""
    return NamespaceSelector(settings.store, _log_suffix(settings)).go_private()


def _log_suffix(settings: Settings) -> str:
    store = settings.store
    places = [store.master_server_address, ":".join(store.storage_backends)]
    place = " and ".join(filter(None, places)) or "memory"
    return f" in {place}, by {store.store_pipeline}"
