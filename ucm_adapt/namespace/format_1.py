"""Finds the namespace that has a launch's blocks in format 1.

A server only reads that namespace, for its blocks and its policy file. The id is frozen: it hashes
the fields that are listed here, by `keys.Namespace.of`, and the blocks are named by `keys.Chain`.
The tests hold all three, and the weights' fingerprint, to what format 1 has stored.

Format 1 hashed a few settings that do not shape KV. So a launch whose own id is not stored can read
an *equivalent* namespace, which differs only in such settings.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from ucm_adapt.keys import Namespace
from ucm_adapt.log import logger
from ucm_adapt.namespace.equivalence import Normalizer
from ucm_adapt.namespace.fields import Fields
from ucm_adapt.store import StoreConfig, manifests, mounts, names, policy_state
from ucm_adapt.store.manifests import Manifest, differences
from ucm_adapt.store.storage_calls import call_on_roots

_LOGGED_FIELDS = 6
# The fields that format 1's servers hashed, at the top level and for each rank. Never add to these.
_SERVER_FIELDS = {
    *("engine", "cache_namespace", "block_tokens", "dtype", "quantization", "model_config"),
    *("max_model_len", "ranks", "sliding_window", "draft", "kv_cache_dtype", "attention_ranks"),
}
_RANK_FIELDS = {
    *("weights", "draft_weights", "attention_backends", "kv_layout", "kv_cache_dtype"),
    "cache_groups",
}
# Only an unusual launch has one of these, such as one with --model-impl transformers. The first
# servers left them out, and so mixed that launch's KV with the usual launch's. Hashing them too
# gives it another id, under which it finds only the blocks of servers that also hashed them.
_SEPARATING_FIELDS = {
    *("settings", "max_model_len_is_fitted", "enable_kv_nz"),
    *("derived_model_config", "attn_temperature_tuning", "rescales_positions"),
}


def find(store: StoreConfig, fields: Fields, normalize: Normalizer, own: bytes) -> bytes | None:
    """Returns the id of the launch's format-1 namespace, or None if there is none to read.

    `own` is the id of its format-2 namespace. The call can wait for storage.
    """
    if later := _later_fields(fields):
        logger.info("format 1 is not read, since its namespaces do not cover %s", later[0])
        return None
    hashed = Namespace.of(fields)
    lacking = mounts.roots_without(store, hashed.id)
    if len(lacking) == len(store.storage_backends):
        if equivalent := _equivalent(hashed, mounts.read_manifests(store, lacking), normalize):
            return equivalent
        # Mooncake cannot be listed, so it may have blocks of any namespace.
        if not store.uses_mooncake and not _has_the_only_policy_file(store, hashed.id, own):
            return None
    return hashed.id


def _equivalent(own: Namespace, stored: Sequence[Manifest], normalize: Normalizer) -> bytes | None:
    """Returns the id of a stored namespace that has the same KV as `own`."""
    if not stored:
        return None
    try:
        ours = Manifest.parse(own.id.hex(), own.manifest)
    except ValueError as error:
        logger.warning("namespace %s cannot be compared with stored ones: %s", own.id.hex(), error)
        return None
    normalized_id = Namespace.of(normalize(ours.fields)).id
    # Sorting makes every server choose the same one of several equivalent namespaces.
    for theirs in sorted(stored, key=lambda manifest: manifest.namespace):
        if Namespace.of(normalize(theirs.fields)).id != normalized_id:
            continue
        # A manifest that does not hash to its directory's name does not describe those blocks.
        if Namespace.of(theirs.fields).id.hex() == theirs.namespace:
            differing = "; ".join(map(str, differences(ours, theirs)))
            logger.info("format 1 has the same KV in %s, although %s", theirs.namespace, differing)
            return bytes.fromhex(theirs.namespace)
    _log_near_match(ours, stored, normalize)
    return None


def _log_near_match(ours: Manifest, stored: Sequence[Manifest], normalize: Normalizer) -> None:
    """Tells an operator who has just upgraded why a similar namespace's blocks will not hit."""

    def normalized(manifest: Manifest) -> Manifest:
        return dataclasses.replace(manifest, fields=dict(normalize(manifest.fields)))

    match = manifests.nearest(normalized(ours), map(normalized, stored))
    if match is not None and match.is_near and (reasons := match.describe(_LOGGED_FIELDS)):
        name, because = match.theirs.namespace, "; ".join(reasons)
        logger.info("the format-1 blocks of %s are not read, because %s", name, because)


def _later_fields(fields: Fields) -> list[str]:
    """The fields that format 1 never had.

    Such a field tells apart launches that have one id in format 1, so that id's blocks could be
    those of another launch. A new field that does not do so belongs in format 2's namespace alone,
    beside `chunk_tokens`.
    """
    of_ranks = {name for rank in fields["ranks"] for name in rank}
    unhashed = (fields.keys() - _SERVER_FIELDS) | (of_ranks - _RANK_FIELDS)
    return sorted(unhashed - _SEPARATING_FIELDS)


def _has_the_only_policy_file(store: StoreConfig, namespace: bytes, own: bytes) -> bool:
    """Whether `cache_policy_directory` has a policy file for the launch only in format 1."""

    def has_only_format_1(root: str) -> bool:
        old = policy_state.path_of(root, names.FORMAT_1, namespace)
        new = policy_state.path_of(root, names.FORMAT_2, own)
        return os.path.exists(old) and not os.path.exists(new)

    if not store.cache_policy_directory or (root := store.policy_state_root) is None:
        return False
    return any(answer.result() for _, answer in call_on_roots(store, has_only_format_1, [root]))
