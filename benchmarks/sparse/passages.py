"""The texts of the evaluation, with pass keys hidden in them, and their exact KV.

The prose is the Python language reference, as it ships in `pydoc_data`. It is copyright the Python
Software Foundation, under the PSF License.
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

# Each entry is a topic of `pydoc_data`, and the index of an excerpt of `TOKENS` tokens in it.
# Methods are tuned on `TUNING` only, and the manual reports on `REPORTED` only.
TUNING = (("debugger", 0), ("typesseq", 0), ("string-methods", 0))
REPORTED = (
    *(("specialnames", 0), ("compound", 0), ("types", 0), ("formatstrings", 0)),
    *(("specialnames", 1), ("compound", 1), ("specialnames", 2)),
)

_OWNERS = ("walrus", "tiger", "farmer", "pilot", "castle", "garden", "violin", "dragon", "baker")


@dataclass
class Probe:
    """A continuation of a passage: more prompt tokens, and then the tokens that are decoded."""

    prompt: list[int]
    # The input token of each decode step, followed by the token that the last step should give.
    decoded: list[int]
    # If `decoded` ends with a pass key, the key's position in the passage, from 0 to 1.
    depth: float | None = None


@dataclass
class Passage:
    """A long prompt and its probes. The first probe continues the prose; the rest ask for keys."""

    tokens: list[int]
    probes: list[Probe]


def passage(tokenizer: PreTrainedTokenizerBase, topic: str, excerpt: int) -> Passage:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    rng = random.Random(f"{topic} {excerpt}")
    prose = encode(" ".join(topics[topic].split()))[excerpt * TOKENS :]
    tokens = [tokenizer.bos_token_id, *prose]
    (full_stop,) = encode(".")
    probes = []
    owners, lead_ins = rng.sample(_OWNERS, len(DEPTHS)), rng.sample(range(5), len(DEPTHS))
    for depth, owner, lead_in in zip(DEPTHS, owners, lead_ins, strict=True):
        key = rng.randrange(10 ** (KEY_DIGITS - 1), 10**KEY_DIGITS)
        sentence = f" The pass key of the {owner} is {key}"
        at = tokens.index(full_stop, int(depth * TOKENS)) + 1
        tokens[at:at] = encode(f"{sentence}. Remember it.")
        asked = encode(f"\n\nWhat is the pass key of the {owner}?{sentence}")
        # Decoding starts 0 to 4 tokens early. That penalises a method which chose its blocks some
        # steps ago, and has not chosen again by the time that the key is needed.
        split = len(asked) - KEY_DIGITS - 1 - lead_in
        probes.append(Probe(asked[:split], asked[split:], depth))
    if len(tokens) <= TOKENS + CONTINUED_TOKENS:
        raise BenchError(f"this Python's topic {topic!r} is too short for excerpt {excerpt}")
    continued = Probe([], tokens[TOKENS : TOKENS + CONTINUED_TOKENS + 1])
    return Passage(tokens[:TOKENS], [continued, *probes])


def prefill(model: PreTrainedModel, passage: Passage) -> tuple[list[Tensor], Tensor]:
    """Returns the exact KV of a passage, and reference log-probabilities for its first probe.

    The list has the passage's KV, followed by that of each probe's prompt. Each tensor has the
    shape [layers, heads, tokens, channels], with K's channels before V's. The log-probabilities
    come from transformers' own attention.
    """

    def kv_from(start: int) -> Tensor:
        pairs = [(layer.keys[0, :, start:], layer.values[0, :, start:]) for layer in past.layers]
        return torch.stack([torch.cat(pair, dim=-1) for pair in pairs])

    model.set_attn_implementation("sdpa")
    past = model.model(torch.tensor([passage.tokens]), use_cache=True).cache
    kv = [kv_from(0)]
    for probe in passage.probes:
        if probe.prompt:
            model.model(torch.tensor([probe.prompt]), cache=past)
        kv.append(kv_from(TOKENS))
        if probe.prompt:
            past.crop(-len(probe.prompt))
    continued = model(torch.tensor([passage.probes[0].decoded[:-1]]), cache=past)
    return kv, continued.logits[0].log_softmax(dim=-1)
