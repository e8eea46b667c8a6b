"""What a request asks of us in `kv_transfer_params`, which any client can set to anything.

It can only make its own request do less, or wait for a time that the server sets. The engine has
accepted the request by now, so a bad value is logged and not refused. Where we cannot tell what
the client meant, the request is not saved, since a save cannot be taken back.

This runs on the engine's scheduler, so its time does not depend on the size of what was sent.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

LOAD, SAVE, LAST_BLOCK = "ucm_load", "ucm_save", "ucm_last_block"
# A client that was written for LMCache, or for vLLM's own offloading, opts out with these.
_SKIP_SAVE = "lmcache.skip_save"
_MAX_SAVED, _MAX_LOADED, _TIERS = "max_offload_tokens", "max_load_tokens", "kv_load_tiers"
# LMCache keeps apart the KV of requests whose tags differ. Our keys do not cover them.
_TAG = "lmcache.tag."

MAX_KEYS = 256  # the connectors that send the most have about twenty
_SHOWN_CHARACTERS = 40
_HASH = re.compile("[0-9a-f]{64}")

Warn = Callable[[str], None]


class Params(NamedTuple):
    load: bool = True
    save: bool = True
    do_remote_decode: bool = False  # another server will decode it
    last_block: bytes | None = None  # that the server which prefilled it has named
    max_saved_tokens: int = sys.maxsize  # from the prompt's start; `save` is false if it is 0
    max_loaded_tokens: int = sys.maxsize  # after the engine's own hit; likewise for `load`


NO_PARAMS = Params()


def read_params(given: object, warn: Warn) -> Params:
    if not isinstance(given, dict):
        return NO_PARAMS
    keys_allow_load, keys_allow_save = _allowed_by_keys(given, warn)
    max_loaded, max_saved = _limit(given, _MAX_LOADED, warn), _limit(given, _MAX_SAVED, warn)
    load = [keys_allow_load, _allows(given, LOAD, warn), max_loaded, _reads_storage(given, warn)]
    save = [keys_allow_save, _allows(given, SAVE, warn), max_saved, not given.get(_SKIP_SAVE)]
    do_remote_decode = given.get("do_remote_decode") is True
    return Params(
        all(load), all(save), do_remote_decode, _last_block(given, warn), max_saved, max_loaded
    )


def _allowed_by_keys(given: dict[Any, Any], warn: Warn) -> tuple[bool, bool]:
    """Whether the keys that we do not read leave the request free to load, and to save."""
    if len(given) > MAX_KEYS:
        warn(
            f"kv_transfer_params has {len(given)} keys, and we look through at most {MAX_KEYS}, "
            "so the request is not saved"
        )
        return True, False
    starts = [key[:_SHOWN_CHARACTERS] for key in given if isinstance(key, str)]
    for key in starts:
        if key.startswith(_TAG):
            warn(
                f"kv_transfer_params has LMCache's tag {key!r:.40}, so the request bypasses the "
                "cache; cache_salt keeps requests apart"
            )
            return False, False
    for key in starts:
        if key.strip().lower().startswith("ucm") and key not in (LOAD, SAVE, LAST_BLOCK):
            warn(
                f"kv_transfer_params has the unknown key {key!r:.40}, so the request is not "
                f"saved; we read {LOAD} and {SAVE}"
            )
            return True, False
    return True, True


def _allows(given: dict[Any, Any], key: str, warn: Warn) -> bool:
    """Whoever sets one of these at all means to opt out."""
    if not isinstance(value := given.get(key), (bool, type(None))):
        warn(f"{key} in kv_transfer_params must be true or false, and counts as false")
    return value is None or value is True


def _limit(given: dict[Any, Any], key: str, warn: Warn) -> int:
    tokens = given.get(key)
    if tokens is None:
        return sys.maxsize
    if type(tokens) is int and tokens >= 0:
        return min(tokens, sys.maxsize)
    warn(f"{key} in kv_transfer_params must be a whole number of tokens, and counts as 0")
    return 0


def _reads_storage(given: dict[Any, Any], warn: Warn) -> bool:
    """Whether storage is among the tiers that the request will load from."""
    tiers = given.get(_TIERS)
    if tiers is None:
        return True
    if isinstance(tiers, list) and len(tiers) <= MAX_KEYS:
        media = [_medium(tier) for tier in tiers]
        if None not in media:
            return "STORAGE" in media
    warn(f'{_TIERS} in kv_transfer_params must list tiers like {{"medium": "STORAGE"}}; none loads')
    return False


def _medium(tier: object) -> str | None:
    """None for what is not a tier. One that names no medium takes in storage."""
    if not isinstance(tier, dict):
        return None
    if (medium := tier.get("medium")) is None:
        return "STORAGE"
    name = medium[:_SHOWN_CHARACTERS].upper() if isinstance(medium, str) else None
    return name if name in ("CPU", "STORAGE") else None


def _last_block(given: dict[Any, Any], warn: Warn) -> bytes | None:
    if isinstance(name := given.get(LAST_BLOCK), str) and _HASH.fullmatch(name):
        # That flag is the promise of a connector beside us, such as NIXL, to bring the KV itself.
        return None if given.get("do_remote_prefill") else bytes.fromhex(name)
    if name is not None:
        warn(f"{LAST_BLOCK} in kv_transfer_params is not a block's hash, so nothing is waited for")
    return None
