"""Reads a request's `kv_transfer_params`, by which it opts out of the cache or joins a handoff.

Any client can set these to anything, so three rules hold:

- A value can only make its own request load or save less, or wait for a time that the server sets.
- A bad value is logged and not refused, because the engine has already accepted the request. If we
  cannot tell what the client meant, the request is not saved, since a save cannot be taken back.
- The time taken does not depend on the size of what was sent, because this code runs on the
  engine's scheduler.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

LOAD, SAVE, LAST_BLOCK = "ucm_load", "ucm_save", "ucm_last_block"
# A client that was written for LMCache, or for vLLM's own offloading, opts out with these keys.
_SKIP_SAVE = "lmcache.skip_save"
_MAX_SAVED, _MAX_LOADED, _TIERS = "max_offload_tokens", "max_load_tokens", "kv_load_tiers"
# LMCache keeps apart the KV of requests whose tags differ. Our block hashes do not cover tags, so a
# request with a tag bypasses the cache.
_TAG = "lmcache.tag."

MAX_KEYS = 256  # The connectors that send the most keys send about twenty.
_MAX_TEXT_LENGTH = 40  # Only this much of a client's text is looked at.
_HASH = re.compile("[0-9a-f]{64}")

Warn = Callable[[str], None]


class Params(NamedTuple):
    """What one request allows and asks for."""

    load: bool = True
    save: bool = True
    # This server is the request's producer: it prefills, and another server decodes.
    do_remote_decode: bool = False
    # On a consumer, the name of the last block that the producer has saved or is saving.
    last_block: bytes | None = None
    # Counted from the start of the prompt. If it is 0, `save` is false.
    max_saved_tokens: int = sys.maxsize
    # Counted from the end of the local hit. If it is 0, `load` is false.
    max_loaded_tokens: int = sys.maxsize


NO_PARAMS = Params()


def read_params(given: object, warn: Warn) -> Params:
    """Read `kv_transfer_params`, of any type. `warn` is called for each value that is bad."""
    if not isinstance(given, dict):
        return NO_PARAMS
    keys_allow_load, keys_allow_save = _allowed_by_keys(given, warn)
    max_loaded, max_saved = (
        _read_limit(given, _MAX_LOADED, warn),
        _read_limit(given, _MAX_SAVED, warn),
    )
    load = [
        keys_allow_load,
        _read_switch(given, LOAD, warn),
        max_loaded,
        _allows_storage(given, warn),
    ]
    save = [keys_allow_save, _read_switch(given, SAVE, warn), max_saved, not given.get(_SKIP_SAVE)]
    do_remote_decode = given.get("do_remote_decode") is True
    return Params(
        all(load), all(save), do_remote_decode, _read_last_block(given, warn), max_saved, max_loaded
    )


def _allowed_by_keys(given: dict[Any, Any], warn: Warn) -> tuple[bool, bool]:
    """Whether the request may load, and whether it may save, judging by its keys' names alone."""
    if len(given) > MAX_KEYS:
        warn(
            f"kv_transfer_params has {len(given)} keys, and we look through at most {MAX_KEYS}, "
            "so the request is not saved"
        )
        return True, False
    names = [key[:_MAX_TEXT_LENGTH] for key in given if isinstance(key, str)]
    for key in names:
        if key.startswith(_TAG):
            warn(
                f"kv_transfer_params has LMCache's tag {key!r:.40}, so the request bypasses the "
                "cache; cache_salt keeps requests apart"
            )
            return False, False
    # A misspelling of one of our keys, such as "ucm_safe", was probably meant as an opt-out.
    for key in names:
        if key.strip().lower().startswith("ucm") and key not in (LOAD, SAVE, LAST_BLOCK):
            warn(
                f"kv_transfer_params has the unknown key {key!r:.40}, so the request is not "
                f"saved; we read {LOAD} and {SAVE}"
            )
            return True, False
    return True, True


def _read_switch(given: dict[Any, Any], key: str, warn: Warn) -> bool:
    """Read a switch that is on by default. Whoever sets it means to opt out, so junk is false."""
    if not isinstance(value := given.get(key), (bool, type(None))):
        warn(f"{key} in kv_transfer_params must be true or false, and counts as false")
    return value is None or value is True


def _read_limit(given: dict[Any, Any], key: str, warn: Warn) -> int:
    """Read a limit in tokens. A missing limit is `sys.maxsize`, and a bad one is 0."""
    tokens = given.get(key)
    if tokens is None:
        return sys.maxsize
    if type(tokens) is int and tokens >= 0:
        return min(tokens, sys.maxsize)
    warn(f"{key} in kv_transfer_params must be a whole number of tokens, and counts as 0")
    return 0


def _allows_storage(given: dict[Any, Any], warn: Warn) -> bool:
    """Whether vLLM's `kv_load_tiers`, if the request has it, allows loads from storage."""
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
    """A tier's medium, or None if the tier is invalid. A tier without a medium includes storage."""
    if not isinstance(tier, dict):
        return None
    if (medium := tier.get("medium")) is None:
        return "STORAGE"
    name = medium[:_MAX_TEXT_LENGTH].upper() if isinstance(medium, str) else None
    return name if name in ("CPU", "STORAGE") else None


def _read_last_block(given: dict[Any, Any], warn: Warn) -> bytes | None:
    if isinstance(name := given.get(LAST_BLOCK), str) and _HASH.fullmatch(name):
        # `do_remote_prefill` means that another connector, such as NIXL, will bring the KV. There
        # is then no need to wait for the store to have it.
        return None if given.get("do_remote_prefill") else bytes.fromhex(name)
    if name is not None:
        warn(f"{LAST_BLOCK} in kv_transfer_params is not a block's hash, so nothing is waited for")
    return None
