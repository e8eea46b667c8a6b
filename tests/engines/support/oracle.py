"""A stand-in for the model that notices any wrong byte of KV.

A token's KV is a function of every token up to it, and of whatever else should set the request
apart. Each forward pass checks the whole context against that function before it adds to it.
"""

import itertools
import zlib
from dataclasses import dataclass, field

import torch
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from tests.cpu_engines.models import VOCABULARY
from tests.cpu_engines.models import prompt as prompt

_MODULUS = 1_000_003  # small enough for float32 to hold every value exactly


class WrongKV(AssertionError):
    pass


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
        self.states = torch.tensor(states, dtype=torch.float32)


@dataclass
class Work:
    """A request's part in one step."""

    sequence: Sequence
    tables: tuple
    start: int
    end: int
    saw_wrong_kv: bool = False
    # By group: the tokens into the step, and the block outside the table that gets that state.
    checkpoints: dict = field(default_factory=dict)

    def sample(self):
        return (self.sequence.tokens[self.end] + self.saw_wrong_kv) % VOCABULARY


class Model:
    """One rank's layers. A `lenient` one answers wrong KV as a real one does, with wrong tokens."""

    def __init__(self, tensors, groups, managers, shard, lenient):
        self._tensors, self._shard, self._lenient = tensors, shard, lenient
        self._groups = {
            layer: (index, manager)
            for index, (group, manager) in enumerate(zip(groups, managers, strict=True))
            for layer in group.layer_names
        }
        self._states = [name for name in tensors if isinstance(self._groups[name][1], MambaManager)]

    def clear(self, block_ids):
        for layer in self._tensors.keys() - self._states:
            self._tensors[layer][list(block_ids)] = 0

    def copy_states_forward(self, batch):
        """As vLLM's runners do, before they let a connector start."""
        for layer, work in itertools.product(self._states, batch):
            if work.start:
                for piece in self._pieces(layer):
                    before, after = (
                        self._state_block(layer, work, at) for at in (work.start, work.end)
                    )
                    piece[after] = piece[before].clone()

    def forward(self, layer, batch):
        """Check each request's KV from before its `start`, and write it up to its `end`."""
        base = 1000 * (list(self._tensors).index(layer) + 8 * self._shard)
        for work in batch:
            (self._update_state if layer in self._states else self._attend)(layer, work, base)

    def running_state(self, layer, work):
        return [piece[self._state_block(layer, work, work.end)] for piece in self._pieces(layer)]

    def _attend(self, layer, work, base):
        (index, manager), tensor = self._groups[layer], self._tensors[layer]
        tensor = tensor if tensor.dim() == 4 else tensor.unsqueeze(1)
        _, heads, block_tokens, channels = tensor.shape
        first = manager.get_num_skipped_tokens(work.start)
        positions, old = torch.arange(first, work.end), work.start - first
        blocks = torch.tensor(work.tables[index])[positions // block_tokens]
        offsets = positions % block_tokens
        pattern = torch.arange(heads * channels).view(heads, channels) + base
        kv = work.sequence.states[positions, None, None] + pattern
        wrong = (tensor[blocks[:old], :, offsets[:old]] != kv[:old]).flatten(1).any(1)
        if wrong.any():
            self._report_wrong_kv(work, f"{layer}, token {first + wrong.nonzero()[0].item()}")
        tensor[blocks[old:], :, offsets[old:]] = kv[old:] + work.saw_wrong_kv

    def _update_state(self, layer, work, base):
        states, block = work.sequence.states, self._state_block(layer, work, work.end)
        for piece in self._pieces(layer):
            if work.start and (piece[block] != states[work.start - 1] + base).any():
                self._report_wrong_kv(work, f"{layer}, the state after {work.start} tokens")
            piece[block] = states[work.end - 1] + base + work.saw_wrong_kv
            passed, checkpoint = self._checkpoint(layer, work)
            if passed > work.start and checkpoint:
                piece[checkpoint] = states[passed - 1] + base + work.saw_wrong_kv

    def _checkpoint(self, layer, work):
        """The tokens after which a prefill leaves a second state, and the block that gets it."""
        index, manager = self._groups[layer]
        if hasattr(manager, "take_pending_prefill_checkpoints"):
            offset, block = work.checkpoints.get(index, (0, None))
            return work.start + offset, block
        # Given the block before its own, a prefill leaves there the state at the last place
        # where a hit can end, which need not be that block's end.
        slot_end, passed = (
            (work.end - 1) // size * size
            for size in (manager.block_size, manager.scheduler_block_size)
        )
        return passed, self._state_block(layer, work, slot_end)

    def _report_wrong_kv(self, work, where):
        work.saw_wrong_kv = True
        if not self._lenient:
            raise WrongKV(f"shard {self._shard}, {where}")

    def _pieces(self, layer):
        tensor = self._tensors[layer]
        return tensor if isinstance(tensor, list) else [tensor.view(torch.float32)]

    def _state_block(self, layer, work, tokens):
        index, manager = self._groups[layer]
        return work.tables[index][(tokens - 1) // manager.block_size]
