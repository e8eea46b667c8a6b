"""The evaluation's texts, with pass keys hidden in them, and their exact KV.

The prose is the Python language reference, as it ships in `pydoc_data`. It is copyright the
Python Software Foundation, under the PSF License.
"""

from __future__ import annotations

import random
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ucm_adapt.tools.bench.workload import BenchError

TOKENS = 4096
CONTINUED_TOKENS = 96
DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
KEY_DIGITS = 5

# A topic, and which of its stretches. Methods are tuned on the first set, and never on the second.
TUNING = (("debugger", 0), ("typesseq", 0), ("string-methods", 0))
REPORTED = (
    *(("specialnames", 0), ("compound", 0), ("types", 0), ("formatstrings", 0)),
    *(("specialnames", 1), ("compound", 1), ("specialnames", 2)),
)

_OWNERS = ("walrus", "tiger", "farmer", "pilot", "castle", "garden", "violin", "dragon", "baker")


@dataclass
class Probe:
    """Tokens that follow a passage: some more of the prompt, and then those that are decoded."""

    prompt: list[int]
    decoded: list[int]  # the input of each step, and then the token after the last
    depth: float | None = None  # of the pass key that `decoded` ends with


@dataclass
class Passage:
    tokens: list[int]
    probes: list[Probe]


def passage(tokenizer: PreTrainedTokenizerBase, topic: str, stretch: int) -> Passage:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    chance = random.Random(f"{topic} {stretch}")
    prose = encode(" ".join(topics[topic].split()))[stretch * TOKENS :]
    tokens = [tokenizer.bos_token_id, *prose]
    (full_stop,) = encode(".")
    probes = []
    owners, lead_ins = chance.sample(_OWNERS, len(DEPTHS)), chance.sample(range(5), len(DEPTHS))
    for depth, owner, lead_in in zip(DEPTHS, owners, lead_ins, strict=True):
        key = chance.randrange(10 ** (KEY_DIGITS - 1), 10**KEY_DIGITS)
        sentence = f" The pass key of the {owner} is {key}"
        at = tokens.index(full_stop, int(depth * TOKENS)) + 1
        tokens[at:at] = encode(f"{sentence}. Remember it.")
        asked = encode(f"\n\nWhat is the pass key of the {owner}?{sentence}")
        # Decoding starts a varying way before the key, so that a stale choice has its cost.
        split = len(asked) - KEY_DIGITS - 1 - lead_in
        probes.append(Probe(asked[:split], asked[split:], depth))
    if len(tokens) <= TOKENS + CONTINUED_TOKENS:
        raise BenchError(f"this Python's topic {topic!r} is too short for stretch {stretch}")
    continued = Probe([], tokens[TOKENS : TOKENS + CONTINUED_TOKENS + 1])
    return Passage(tokens[:TOKENS], [continued, *probes])


def prefill(model: PreTrainedModel, passage: Passage) -> tuple[list[Tensor], Tensor]:
    """The passage's KV and then each probe's prompt's, as [layers, heads, tokens, K beside V].

    Beside them, transformers' own log-probabilities for the first probe.
    """

    def since(start: int) -> Tensor:
        pairs = [(layer.keys[0, :, start:], layer.values[0, :, start:]) for layer in past.layers]
        return torch.stack([torch.cat(pair, dim=-1) for pair in pairs])

    model.set_attn_implementation("sdpa")
    past = model.model(torch.tensor([passage.tokens]), use_cache=True).cache
    kv = [since(0)]
    for probe in passage.probes:
        if probe.prompt:
            model.model(torch.tensor([probe.prompt]), cache=past)
        kv.append(since(TOKENS))
        if probe.prompt:
            past.crop(-len(probe.prompt))
    continued = model(torch.tensor([passage.probes[0].decoded[:-1]]), cache=past)
    return kv, continued.logits[0].log_softmax(dim=-1)
