"""A stand-in for the model that notices any wrong byte of KV.

A token's KV is a function of every token up to it, and of whatever else should set the request
apart. Each forward pass checks the whole context against that function before it adds to it.
"""

import random
import zlib

import torch

from tests.cpu_engines.models import VOCABULARY

_MODULUS = 1_000_003  # small enough for float32 to hold every value exactly


class WrongKV(AssertionError):
    pass


def prompt(length, seed=0):
    return random.Random(seed).choices(range(1, VOCABULARY), k=length)


class Sequence:
    """A prompt, its greedy continuation, and the state behind each position's KV."""

    def __init__(self, prompt_tokens, new_tokens, identity):
        self.tokens, states = list(prompt_tokens), []
        state = zlib.crc32(repr(identity).encode())
        # Async scheduling runs a little past a request's end.
        for position in range(len(prompt_tokens) + new_tokens + 2):
            if position == len(self.tokens):
                self.tokens.append(state % VOCABULARY)
            state = (state * 7919 + self.tokens[position] + 1) % _MODULUS
            states.append(state)
        self._states = torch.tensor(states, dtype=torch.float32)

    def forward(self, tensors, rank, block_ids, start, end):
        """Check the KV of the tokens before `start`, and write it for those up to `end`."""
        for layer, tensor in enumerate(tensors.values()):
            _, heads, block_tokens, channels = tensor.shape
            positions = torch.arange(end)
            blocks = torch.tensor(block_ids)[positions // block_tokens]
            offsets = positions % block_tokens
            pattern = torch.arange(heads * channels).view(heads, channels) + 1000 * (
                layer + 8 * rank
            )
            kv = self._states[:end, None, None] + pattern
            wrong = (tensor[blocks[:start], :, offsets[:start]] != kv[:start]).flatten(1).any(1)
            if wrong.any():
                raise WrongKV(f"rank {rank}, layer {layer}, token {wrong.nonzero()[0].item()}")
            tensor[blocks[start:], :, offsets[start:]] = kv[start:]
