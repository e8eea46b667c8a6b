"""Computes a namespace's id in either format, and format 1's chain of hashes.

Format 2's chain is in `ucm_adapt.chain`. docs/format.md is the specification. A change to any hash
here would turn all that users have stored into misses, so the tests fix their values.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

SCHEME = b"ucm-adapt keys 1"
SCHEME_2 = b"ucm-adapt keys 2"


def digest(*fields: bytes) -> bytes:
    """SHA-256 over length-prefixed fields, so that ("ab", "c") differs from ("a", "bc")."""
    return hashlib.sha256(length_prefixed(fields)).digest()


def length_prefixed(fields: Iterable[bytes]) -> bytes:
    return b"".join([_length(len(field)) + field for field in fields])


def _length(size: int) -> bytes:
    return size.to_bytes(8, "little")


@dataclass(frozen=True)
class Namespace:
    """The hash of everything about a server that affects its KV. Equal ids share their blocks."""

    id: bytes  # 16 bytes.
    manifest: str  # The text of manifest.json, which lists the fields that were hashed.

    @classmethod
    def of(cls, fields: Mapping[str, Any], **notes: object) -> Namespace:
        """Format 1's namespace for these JSON values. `notes` go only in the manifest."""
        return cls._hashed(SCHEME, fields, notes)

    @classmethod
    def of_chunks(cls, fields: Mapping[str, Any], **notes: object) -> Namespace:
        """Format 2's namespace for these JSON values. `notes` go only in the manifest."""
        return cls._hashed(SCHEME_2, fields, notes)

    @classmethod
    def _hashed(
        cls, scheme: bytes, fields: Mapping[str, Any], notes: Mapping[str, object]
    ) -> Namespace:
        canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        manifest = json.dumps({**notes, "fields": json.loads(canonical)}, indent=2)
        return cls(digest(scheme, canonical.encode())[:16], manifest + "\n")


class Medium(NamedTuple):
    """A multimodal input, such as an image, for which the prompt has placeholder tokens."""

    offset: int  # The index of the first placeholder token.
    length: int  # The number of placeholder tokens.
    content: bytes  # Bytes that tell this input from any other, such as its hash.


class HashedBlocks:
    """The hashes of a request's leading blocks, each of `unit` tokens: the hash block size."""

    def __init__(self, namespace: bytes, unit: int) -> None:
        self.namespace = namespace
        self.unit = unit
        self.hashes: list[bytes] = []

    @property
    def tokens(self) -> int:
        """The number of tokens in the blocks that have been hashed so far."""
        return len(self.hashes) * self.unit

    def of(self, block_tokens: int, first: int, end: int) -> list[bytes]:
        """The hashes of blocks `first` to `end - 1` of a cache group with larger blocks.

        `block_tokens` is a multiple of the hash block size, and a block takes the hash at which it
        ends. With a hash block size of 16, blocks of 48 tokens have `hashes[2]`, `hashes[5]` and so
        on. Blocks that have not been hashed yet are left out.
        """
        hashes_per_block = block_tokens // self.unit
        return self.hashes[
            (first + 1) * hashes_per_block - 1 : end * hashes_per_block : hashes_per_block
        ]


class Chain(HashedBlocks):
    """One request's block hashes in format 1. Each covers its block and everything before it.

    `block_tokens` is the hash block size, which the attribute `unit` holds. The first hash also
    covers the namespace, the request's `salt` and the digests of its LoRA `adapter`.

    A draft model's KV depends on the tokens that follow a block. With `lookahead`, each hash covers
    that many of them too: with blocks of 16 and a lookahead of 2, the first covers tokens 0 to 17.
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
        super().__init__(namespace, block_tokens)
        self._lookahead = lookahead
        salted = (salt or "").encode("utf-8", "surrogatepass")
        self._last = digest(SCHEME, namespace, salted, *adapter)
        # Each medium is an extra field in the first hash that covers one of its tokens. This maps
        # the index of that hash to its extra fields, already length-prefixed.
        self._media: dict[int, bytes] = {}
        for offset, length, content in media:
            block = max(offset - lookahead, 0) // block_tokens
            field = struct.pack("<QQ", offset, length) + content
            self._media[block] = self._media.get(block, b"") + _length(len(field)) + field

    def extend(self, tokens: Sequence[int], blocks: int) -> None:
        """Grow the chain to `blocks` hashes, or to as many as `tokens` has whole blocks for.

        `tokens` are all of the request's tokens, including those that are already hashed.
        """
        size, first = self.unit, len(self.hashes)
        end = min(blocks, (len(tokens) - self._lookahead) // size)
        if first >= end:
            return
        new_tokens = tokens[first * size : end * size + self._lookahead]
        data = struct.pack(f"<{len(new_tokens)}q", *new_tokens)
        width = 8 * (size + self._lookahead)  # The bytes of `data` that one hash covers.
        # Each hash is `digest(last, tokens, *media)`. That is written out here because this loop
        # runs on the engine's scheduler, where a call and a list for every block would add up.
        last, hash_prefix, tokens_prefix = self._last, _length(32), _length(width)
        for block, at in enumerate(range(0, 8 * size * (end - first), 8 * size), first):
            media = self._media.get(block, b"")
            fields = (hash_prefix, last, tokens_prefix, data[at : at + width], media)
            last = hashlib.sha256(b"".join(fields)).digest()
            self.hashes.append(last)
        self._last = last
