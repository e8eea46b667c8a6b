"""What makes two KV blocks the same. docs/format.md is the specification.

A change to any hash here turns users' stores cold, so the tests pin them.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

SCHEME = b"ucm-adapt keys 1"


def digest(*fields: bytes) -> bytes:
    """SHA-256 over length-prefixed fields, so that no two lists of fields run together."""
    return hashlib.sha256(
        b"".join([len(field).to_bytes(8, "little") + field for field in fields])
    ).digest()


@dataclass(frozen=True)
class Namespace:
    """Everything about a server that shapes its KV. Servers share blocks if their fields match."""

    id: bytes
    manifest: str

    @classmethod
    def of(cls, fields: Mapping[str, Any], **notes: str) -> Namespace:
        """`fields` are JSON values. `notes` go in the manifest, but do not affect the id."""
        canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        manifest = json.dumps({**notes, "fields": json.loads(canonical)}, indent=2)
        return cls(digest(SCHEME, canonical.encode())[:16], manifest + "\n")


class Chain:
    """One request's block hashes. Each covers its own tokens and everything before them."""

    def __init__(self, namespace: bytes, block_tokens: int, salt: str | None = None) -> None:
        self.hashes: list[bytes] = []
        self._block_tokens = block_tokens
        # The bytes of `digest(previous, tokens)`, in one call.
        self._pack = struct.Struct(f"<Q32sQ{block_tokens}q").pack
        self._last = digest(SCHEME, namespace, (salt or "").encode("utf-8", "surrogatepass"))

    def extend(self, tokens: Sequence[int], blocks: int) -> None:
        """Hash up to `blocks` whole blocks. `tokens` are all of the request's, from its first."""
        size = self._block_tokens
        for start in range(len(self.hashes) * size, blocks * size, size):
            fields = self._pack(32, self._last, 8 * size, *tokens[start : start + size])
            self._last = hashlib.sha256(fields).digest()
            self.hashes.append(self._last)
