"""GSAOnDevice, the method that summarises a block by a short bit hash of each of its keys."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ucm_adapt.sparse.esa import mean_logits
from ucm_adapt.sparse.method import Method

_WORD_BITS = 64


class GSAOnDevice(Method):
    """Scores a block by the key whose hash is nearest to the query's in Hamming distance.

    A hash is the signs of a randomly rotated vector (SimHash), so the fraction of bits in which
    two hashes differ estimates the angle between the vectors: 16 bits of 64 mean 45 degrees.

    What is hashed is a key's offset from its block's mean key. The keys themselves all point in
    much the same direction, so their hashes would hardly differ.
    """

    def summarise(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        means = keys.mean(dim=2, keepdim=True)
        offsets = keys - means
        return means.squeeze(2), offsets.norm(dim=3).mean(dim=2), _hash(offsets)

    def score(self, query: Tensor, *summary: Tensor) -> Tensor:
        means, radii, hashes = summary
        # [requests, blocks, heads, group, tokens, words]
        differing = hashes[:, :, :, None] ^ _hash(query)[:, None, :, :, None]
        nearest = _count_bits(differing).amin(dim=4).permute(0, 2, 3, 1)
        cosine = torch.cos(nearest * (math.pi / (hashes.shape[-1] * _WORD_BITS)))
        lengths = query.norm(dim=3, keepdim=True) * radii.transpose(1, 2)[:, :, None]
        return mean_logits(query, means) + lengths * cosine


def _hash(vectors: Tensor) -> Tensor:
    """Hashes [..., channels] to 64-bit words, with about one bit for each channel."""
    rotation, bit_values = _hasher(vectors.shape[-1], vectors.dtype, vectors.device)
    signs = (vectors @ rotation > 0).view(torch.uint8).unflatten(-1, (-1, 8))
    return (signs * bit_values).sum(dim=-1, dtype=torch.uint8).view(torch.int64)


@functools.cache
def _hasher(channels: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the rotation, and the value of each bit in a byte.

    The seed is fixed, so that a server gives the same answers after a restart.
    """
    bits = -(-channels // _WORD_BITS) * _WORD_BITS
    noise = torch.randn(bits, bits, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    rotation = torch.linalg.qr(noise).Q[:channels]
    return rotation.to(device, dtype), (1 << torch.arange(8)).to(device, torch.uint8)


def _count_bits(words: Tensor) -> Tensor:
    """Counts the set bits along the last axis, and overwrites `words`.

    torch has no popcount, so this adds neighbouring fields of 1, 2 and 4 bits, and then the bytes.
    """
    words -= (words >> 1).bitwise_and_(0x5555555555555555)
    upper = (words >> 2).bitwise_and_(0x3333333333333333)
    words.bitwise_and_(0x3333333333333333).add_(upper)
    words.add_(words >> 4).bitwise_and_(0x0F0F0F0F0F0F0F0F)
    counts = words.mul_(0x0101010101010101).bitwise_right_shift_(56)
    # The caller takes a minimum, which a CPU finds ten times as fast in int16.
    return counts.sum(dim=-1, dtype=torch.int16)
