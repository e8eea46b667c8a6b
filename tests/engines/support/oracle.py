"""The oracle: a stand-in for the model that notices any wrong byte of KV.

As in a real model, a token's KV depends on every token up to it. Here it is a rolling hash of those
tokens, seeded with the request's identity, plus an offset for the layer, the shard and the element.
So the right KV is known for every position. Each forward pass compares all the KV that it would
read with those values, and then writes the KV of its new tokens. A block from another prompt, layer
or rank, or one that was never loaded, raises `WrongKV`.
"""

import itertools
import zlib
from dataclasses import dataclass, field

import torch
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from tests.cpu_engines.models import VOCABULARY
from tests.cpu_engines.models import prompt as prompt

_MODULUS = 1_000_003  # This is small enough for float32 to hold every value exactly.
_RINGS = ("CircularBufferManager", "KpoolTailManager")


class WrongKV(AssertionError):
    """A forward pass found KV that does not belong to its request."""


class Sequence:
    """A prompt and the tokens that a correct engine generates for it.

    `states[i]` is the rolling hash of the tokens up to position i, from which their KV is made.
    """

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
    """One request's share of a step: the tokens from `start` to `end`.

    `tables` holds the request's block table for each cache group.
    """

    sequence: Sequence
    tables: tuple
    start: int
    end: int
    saw_wrong_kv: bool = False
    # For each cache group: how many tokens into the step its checkpoint is taken, and the block
    # outside the block table that receives it.
    checkpoints: dict = field(default_factory=dict)
    # The end of a hit that vLLM computes again, only to fill the windows that it does not cache.
    replay: range = range(0)

    def sample(self):
        """Returns the next token, which is wrong if the pass has read wrong KV."""
        return (self.sequence.tokens[self.end] + self.saw_wrong_kv) % VOCABULARY


class Model:
    """One rank's layers, which check and write KV in the engine's real tensors.

    A `lenient` model does not raise `WrongKV`. Like a real model, it goes on to write wrong KV and
    to sample a wrong token. Layerwise loads need that, since a pass can run on a load that fails,
    and the connector then has to discard its results.
    """

    def __init__(self, tensors, groups, managers, shard, lenient):
        self._shard, self._lenient = shard, lenient
        self._groups = {
            layer: (index, manager)
            for index, (group, manager) in enumerate(zip(groups, managers, strict=True))
            for layer in group.layer_names
        }
        # A layer that reads another's KV can be in no group. It has nothing of its own to check.
        self._tensors = tensors = {name: kv for name, kv in tensors.items() if name in self._groups}
        self._states = [name for name in tensors if isinstance(self._groups[name][1], MambaManager)]
        self._rings = {i for i, each in enumerate(managers) if type(each).__name__ in _RINGS}
        self._replayed = {i for i, group in enumerate(groups) if _replayed_tokens(group)}

    def clear(self, block_ids):
        """Zeroes the attention layers' blocks that the scheduler asks a runner to zero."""
        for layer in self._tensors.keys() - self._states:
            self._tensors[layer][list(block_ids)] = 0

    def copy_blocks(self, copies):
        """Gives a request whose local hit ends inside a block its own copy of that block."""
        for (source, target), kv in itertools.product(copies, self._tensors.values()):
            for tensor in kv if isinstance(kv, list) else [kv]:
                tensor[target] = tensor[source]

    def copy_states_forward(self, batch):
        """Copies each request's recurrent state into the block that this step will update.

        vLLM's runners do the same before they let a connector start its loads.
        """
        for layer, work in itertools.product(self._states, batch):
            if work.start:
                for piece in self._pieces(layer):
                    before, after = (
                        self._state_block(layer, work, at) for at in (work.start, work.end)
                    )
                    piece[after] = piece[before].clone()

    def forward(self, layer, batch):
        """Checks each request's KV before its `start`, and writes its KV up to its `end`."""
        if layer not in self._tensors:
            return
        base = 1000 * (list(self._tensors).index(layer) + len(self._tensors) * self._shard)
        for work in batch:
            (self._update_state if layer in self._states else self._attend)(layer, work, base)

    def running_state(self, layer, work):
        return [piece[self._state_block(layer, work, work.end)] for piece in self._pieces(layer)]

    def _attend(self, layer, work, base):
        """Runs an attention layer, which reads the earlier tokens that are within its window."""
        (index, manager), tensor = self._groups[layer], self._tensors[layer]
        if torch.is_tensor(tensor):  # Whatever a row packs, the oracle fills all of its bytes.
            tensor = tensor.view(torch.float32)
        tensor = tensor if tensor.dim() == 4 else tensor.unsqueeze(1)
        _, heads, entries, channels = tensor.shape
        first, first_new = self._tokens_read(index, manager, work)
        block_tokens = manager.block_size // manager.dcp_world_size  # those of this rank
        # An entry of compressed KV stands for several tokens, and has the value of the last.
        ratio = block_tokens // entries
        positions = torch.arange(first // ratio, work.end // ratio) * ratio + ratio - 1
        old = first_new // ratio - first // ratio
        table = torch.tensor(work.tables[index])  # A ring's has one block, for every position.
        blocks = table[positions // block_tokens * (index not in self._rings)]
        offsets = positions // ratio % entries
        pattern = torch.arange(heads * channels).view(heads, channels) + base
        kv = work.sequence.states[positions, None, None] + pattern
        wrong = (tensor[blocks[:old], :, offsets[:old]] != kv[:old]).flatten(1).any(1)
        if wrong.any():
            self._report_wrong_kv(work, f"{layer}, token {positions[:old][wrong][0].item()}")
        new = slice(max(old, len(kv) - entries) if index in self._rings else old, None)
        tensor[blocks[new], :, offsets[new]] = kv[new] + work.saw_wrong_kv

    def _tokens_read(self, index, manager, work):
        """Returns the first earlier token that a layer reads, and the first that it writes."""
        if index in self._rings:  # It is compressed and starts anew each time that it is full.
            return work.start - work.start % manager.block_size, work.start
        first = manager.get_num_skipped_tokens(work.start)
        if index in self._replayed:
            return max(first, work.replay.start), work.start
        return first, max(work.start, min(work.replay.stop, work.end))

    def _update_state(self, layer, work, base):
        """Runs a recurrent layer, which reads only the state after the previous token."""
        states, block = work.sequence.states, self._state_block(layer, work, work.end)
        for piece in self._pieces(layer):
            if work.start and (piece[block] != states[work.start - 1] + base).any():
                self._report_wrong_kv(work, f"{layer}, the state after {work.start} tokens")
            piece[block] = states[work.end - 1] + base + work.saw_wrong_kv
            passed, checkpoint = self._checkpoint(layer, work)
            if passed > work.start and checkpoint:
                piece[checkpoint] = states[passed - 1] + base + work.saw_wrong_kv

    def _checkpoint(self, layer, work):
        """Returns the token count of a prefill's extra state, and the block that receives it."""
        index, manager = self._groups[layer]
        if hasattr(manager, "take_pending_prefill_checkpoints"):
            offset, block = work.checkpoints.get(index, (0, None))
            return work.start + offset, block
        # In other releases the checkpoint goes into the table's block before the running state's.
        # It is the state at the last place where a hit can end, which need not be that block's end.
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
        """Returns the tensors that make up a recurrent layer's state."""
        tensor = self._tensors[layer]
        return tensor if isinstance(tensor, list) else [tensor.view(torch.float32)]

    def _state_block(self, layer, work, tokens):
        """Returns the block that holds the state after that many tokens."""
        index, manager = self._groups[layer]
        return work.tables[index][(tokens - 1) // manager.block_size]


def _replayed_tokens(group):
    """Older releases declare them in the group's spec, and the oldest have no replay."""
    return getattr(getattr(group, "kv_cache_spec", group), "prefix_replay_tokens", 0)
