"""Hashes a sequence of tokens, so that each of its prefixes has a name in the store.

docs/format.md is the specification. A change to any hash here would turn every chunk that users
have stored into a miss, so the tests fix their values.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence

from ucm_adapt.keys import SCHEME_2, Medium, digest, length_prefixed

LINK_TOKENS = 16
_TOKEN_BYTES = 8
_OWNER_BYTES = 8


def chunk_size(chunk_tokens: int, alignment: int) -> int:
    """The setting `chunk_tokens`, rounded down to whole blocks of `alignment`, and at least one."""
    return max(chunk_tokens // alignment, 1) * alignment


def owner_tag(salt: str | None) -> bytes:
    """The tag that the names of all chunks with this `cache_salt` carry."""
    return digest(SCHEME_2, b"owner", _encoded(salt))[:_OWNER_BYTES]


class TokenChain:
    """The hash of every prefix of `tokens`, which depends on neither the server nor its block size.

    The chain has a link for every 16 tokens. The hash of the first 40 tokens is the second link,
    extended by a short link of 8 tokens. Links are computed when they are first asked for, so
    `tokens` may be a list that grows.

    `adapter` is the digest of the request's LoRA adapter, if it has one.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        salt: str | None = None,
        *,
        adapter: bytes = b"",
        media: Sequence[Medium] = (),
    ) -> None:
        self.owner = owner_tag(salt)
        self._tokens = tokens
        # Item i is the hash of the first 16 * i tokens, so the first item is the seed.
        self._links = [digest(SCHEME_2, _encoded(salt), adapter)]
        self._media: dict[int, list[Medium]] = {}  # by the link that has the medium's first token
        for medium in sorted(media):
            self._media.setdefault(medium.offset // LINK_TOKENS, []).append(medium)

    def at(self, length: int) -> bytes:
        """The hash of the first `length` tokens."""
        if not 0 < length <= len(self._tokens):
            raise ValueError(f"a sequence of {len(self._tokens)} tokens has no prefix of {length}")
        link, rest = divmod(length, LINK_TOKENS)
        self._grow(link)
        if not rest:
            return self._links[link]
        tokens = _packed(self._tokens[length - rest : length])
        return digest(self._links[link], tokens, *self._media_fields(link, length))

    def at_each(self, lengths: range) -> list[bytes]:
        """`at` for each of these ascending lengths. That is quick for multiples of 16."""
        if not lengths or lengths.start % LINK_TOKENS or lengths.step % LINK_TOKENS:
            return [self.at(length) for length in lengths]
        self.at(lengths[-1])
        first, last, step = (n // LINK_TOKENS for n in (lengths[0], lengths[-1], lengths.step))
        return self._links[first : last + 1 : step]

    def _grow(self, links: int) -> None:
        """Computes the links that end within the first `16 * links` tokens."""
        first = len(self._links) - 1
        if first >= links:
            return
        data = _packed(self._tokens[first * LINK_TOKENS : links * LINK_TOKENS])
        width = _TOKEN_BYTES * LINK_TOKENS
        # Each link is `digest(last, tokens, *media)`. That is written out here because this loop
        # runs on the engine's scheduler, where a call and a list for every link would add up.
        last, sha256 = self._links[-1], hashlib.sha256
        hash_length, tokens_length = struct.pack("<Q", len(last)), struct.pack("<Q", width)
        for link, at in enumerate(range(0, len(data), width), first):
            fields = b"".join((hash_length, last, tokens_length, data[at : at + width]))
            if link in self._media:
                fields += length_prefixed(self._media_fields(link, (link + 1) * LINK_TOKENS))
            last = sha256(fields).digest()
            self._links.append(last)

    def _media_fields(self, link: int, end: int) -> list[bytes]:
        """A field for each medium that starts in this link, before the token `end`."""
        return [
            struct.pack("<QQ", offset, length) + content
            for offset, length, content in self._media.get(link, ())
            if offset < end
        ]


def _packed(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}q", *tokens)


def _encoded(salt: str | None) -> bytes:
    return (salt or "").encode("utf-8", "surrogatepass")
