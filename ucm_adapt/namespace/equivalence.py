"""Finds a stored namespace that holds the same KV as a server's own, under another id.

Format 1 hashes a few settings into the id that do not shape KV, such as `use_cache` in a model's
configuration. Taking those settings out of the hash would change every id, and make users' stored
blocks unreachable. So a server keeps its own id, unless the store lacks that namespace and has an
equivalent one, which differs only in such settings. The server then joins the stored namespace.
"""

from __future__ import annotations

from collections.abc import Callable

from ucm_adapt.keys import Namespace
from ucm_adapt.log import logger
from ucm_adapt.namespace.fields import Fields
from ucm_adapt.store import StoreConfig, mounts
from ucm_adapt.store.manifests import Manifest, differences

# Removes from a namespace's fields whatever does not shape KV. Two namespaces are equivalent if
# their normalized fields are equal. The function is also given the fields of other servers'
# manifests, so it has to accept any JSON object.
Normalizer = Callable[[Fields], Fields]

# These entries of a model's configuration matter only to training and to transformers' `generate`.
_NOT_FOR_SERVING = ("use_cache", "initializer_range", "output_attentions", "return_dict")


def own_or_equivalent(store: StoreConfig, own: Namespace, normalize: Normalizer) -> Namespace:
    """Returns `own`, unless the store lacks that namespace and has an equivalent one."""
    manifests = mounts.read_manifests(store, unless_stored=own.id)
    stored = {manifest.namespace: manifest for manifest in manifests}
    # Another server may have written our own manifest while the manifests were being read.
    if not stored or own.id.hex() in stored:
        return own
    try:
        ours = Manifest.parse(own.id.hex(), own.manifest)
    except ValueError as error:
        logger.warning("namespace %s cannot be compared with stored ones: %s", own.id.hex(), error)
        return own
    normalized_id = Namespace.of(normalize(ours.fields)).id
    # Sorting makes every server choose the same one of several equivalent namespaces.
    for name, theirs in sorted(stored.items()):
        if Namespace.of(normalize(theirs.fields)).id != normalized_id:
            continue
        equivalent = Namespace.of(theirs.fields, first_written_for=theirs.model or "")
        # A manifest that does not hash to its directory's name does not describe those blocks.
        if equivalent.id.hex() == name:
            differing = "; ".join(map(str, differences(ours, theirs)))
            logger.info("joining namespace %s, whose KV is the same although %s", name, differing)
            return equivalent
    return own


def normalize_model_config(config: object, *ignored: str) -> object:
    """Returns a model's configuration without the `ignored` entries and those no server reads."""
    if not isinstance(config, dict):
        return config
    return {key: item for key, item in config.items() if key not in (*ignored, *_NOT_FOR_SERVING)}
