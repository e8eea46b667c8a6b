"""Joins a stored namespace that differs from a launch's own only in what does not shape KV.

Format 1 has a few such settings among a namespace's fields. Leaving them out would change every
id, and turn users' stores cold. So a launch keeps its id, unless the store lacks that namespace
and has a twin of it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ucm_adapt.keys import Namespace
from ucm_adapt.log import logger
from ucm_adapt.store import StoreConfig, mounts
from ucm_adapt.store.manifests import Manifest, differences

Fields = Mapping[str, Any]

# Of a model's configuration, these matter only to training and to transformers' own generation.
_NOT_FOR_SERVING = ("use_cache", "initializer_range", "output_attentions", "return_dict")


def own_or_twin(
    store: StoreConfig, own: Namespace, essence: Callable[[Fields], Fields]
) -> Namespace:
    """Twins have the same `essence`, which is their fields less the harmless ones.

    It is given other servers' fields too, which may have any form.
    """
    stored = {each.namespace: each for each in mounts.read_manifests(store, unless_stored=own.id)}
    if not stored or own.id.hex() in stored:  # another server may have just written ours
        return own
    try:
        ours = Manifest.parse(own.id.hex(), own.manifest)
    except ValueError as error:
        logger.warning("namespace %s cannot be compared with stored ones: %s", own.id.hex(), error)
        return own
    wanted = Namespace.of(essence(ours.fields)).id
    # In order, so that every server makes the same choice among several twins.
    for name, theirs in sorted(stored.items()):
        if Namespace.of(essence(theirs.fields)).id != wanted:
            continue
        twin = Namespace.of(theirs.fields, first_written_for=theirs.model or "")
        if twin.id.hex() == name:  # or the manifest is not that of these blocks
            logger.info(
                "joining namespace %s, whose KV is the same although %s",
                *(name, "; ".join(map(str, differences(ours, theirs)))),
            )
            return twin
    return own


def without(config: object, *harmless: str) -> object:
    """A model's configuration, less the `harmless` entries and those that no server reads."""
    if not isinstance(config, dict):
        return config
    return {key: item for key, item in config.items() if key not in (*harmless, *_NOT_FOR_SERVING)}
