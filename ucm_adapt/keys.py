"""What makes two KV blocks the same. docs/format.md is the specification.

A change to any hash here turns users' stores cold, so the tests pin them.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

SCHEME = b"ucm-adapt keys 1"


def digest(*fields: bytes) -> bytes:
    """SHA-256 over length-prefixed fields, so that no two lists of fields run together."""
    return hashlib.sha256(b"".join([_length(len(field)) + field for field in fields])).digest()


def _length(size: int) -> bytes:
    return size.to_bytes(8, "little")


@dataclass(frozen=True)
class Namespace:
    """Everything about a server that shapes its KV. Servers share blocks if their fields match."""

    id: bytes
    manifest: str

    @classmethod
    def of(cls, fields: Mapping[str, Any], **notes: object) -> Namespace:
        """`fields` are JSON values. `notes` go in the manifest, but do not affect the id."""
        canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        manifest = json.dumps({**notes, "fields": json.loads(canonical)}, indent=2)
        return cls(digest(SCHEME, canonical.encode())[:16], manifest + "\n")


class Medium(NamedTuple):
    """An input, such as an image, that stands behind a run of placeholder tokens."""

    offset: int
    length: int
    content: bytes  # whatever tells it from any other


class Chain:
    """One request's block hashes. Each covers its own tokens and everything before them.

    With `lookahead`, it also covers that many tokens after them, as a draft model's KV does.
    """

    def __init__(
        self,
        namespace: bytes,
        block_tokens: int,
        salt: str | None = None,
        *,
        adapter: Sequence[bytes] = (),
        media: Sequence[Medium] = (),
        lookahead: int = 0,
    ) -> None:
        self.namespace = namespace
        self.unit = block_tokens
        self.hashes: list[bytes] = []
        self._lookahead = lookahead
        salted = (salt or "").encode("utf-8", "surrogatepass")
        self._last = digest(SCHEME, namespace, salted, *adapter)
        self._media: dict[int, bytes] = {}  # further fields, for the first block that sees each
        for offset, length, content in media:
            block = max(offset - lookahead, 0) // block_tokens
            field = struct.pack("<QQ", offset, length) + content
            self._media[block] = self._media.get(block, b"") + _length(len(field)) + field

    @property
    def tokens(self) -> int:
        """How many have been hashed."""
        return len(self.hashes) * self.unit

    def extend(self, tokens: Sequence[int], blocks: int) -> None:
        """Hash up to `blocks` whole blocks. `tokens` are all of the request's, from its first."""
        size, first = self.unit, len(self.hashes)
        end = min(blocks, (len(tokens) - self._lookahead) // size)
        if first >= end:
            return
        fresh = tokens[first * size : end * size + self._lookahead]
        data, width = struct.pack(f"<{len(fresh)}q", *fresh), 8 * (size + self._lookahead)
        # The bytes that `digest` would hash, without a call and a list for every block.
        last, before, between = self._last, _length(32), _length(width)
        for block, at in enumerate(range(0, 8 * size * (end - first), 8 * size), first):
            fields = (before, last, between, data[at : at + width], self._media.get(block, b""))
            self.hashes.append(last := hashlib.sha256(b"".join(fields)).digest())
        self._last = last

    def of(self, block_tokens: int, first: int, end: int) -> list[bytes]:
        """The hashes so far of some blocks of a multiple of our size: each is its last link's."""
        links = block_tokens // self.unit
        return self.hashes[(first + 1) * links - 1 : end * links : links]
