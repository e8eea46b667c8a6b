"""What a request asks of us in `kv_transfer_params`, which any client can set to anything.

It can only make its own request do less, or wait for a time that the server sets. The engine has
accepted the request by now, so a bad value is logged and not refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

LOAD, SAVE, LAST_BLOCK = "ucm_load", "ucm_save", "ucm_last_block"
_HASH = re.compile("[0-9a-f]{64}")


class Params(NamedTuple):
    load: bool = True
    save: bool = True
    hands_over: bool = False  # another server will decode it
    last_block: bytes | None = None  # that the server which prefilled it has named


NO_PARAMS = Params()


def read_params(given: object, warn: Callable[[str], None]) -> Params:
    if not isinstance(given, dict):
        return NO_PARAMS
    for key in given:
        if str(key).lower().startswith("ucm") and key not in (LOAD, SAVE, LAST_BLOCK):
            warn(f"kv_transfer_params has the unknown key {key!r:.40}; we read {LOAD} and {SAVE}")

    def allows(key: str) -> bool:
        """Whoever sets one of these at all means to opt out."""
        if not isinstance(value := given.get(key), (bool, type(None))):
            warn(f"{key} in kv_transfer_params must be true or false, and counts as false")
        return value is None or value is True

    last_block = None
    if isinstance(name := given.get(LAST_BLOCK), str) and _HASH.fullmatch(name):
        # That flag is the promise of a connector beside us, such as NIXL, to bring the KV itself.
        last_block = None if given.get("do_remote_prefill") else bytes.fromhex(name)
    elif name is not None:
        warn(f"{LAST_BLOCK} in kv_transfer_params is not a block's hash, so nothing is waited for")
    return Params(allows(LOAD), allows(SAVE), given.get("do_remote_decode") is True, last_block)
