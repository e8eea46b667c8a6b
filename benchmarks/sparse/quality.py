"""How far each way of choosing blocks takes the answers from dense attention's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import model as weights
from benchmarks.sparse import passages
from benchmarks.sparse.baselines import BASELINES
from benchmarks.sparse.decoding import Decoding
from benchmarks.sparse.timing import DENSE, METHODS
from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import Budget, SparseConfig
from ucm_adapt.sparse.selector import Selector


@dataclass
class Score:
    """A sample for each token that continues a passage, and for each pass key."""

    agreed: list[bool] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    found: list[tuple[float, bool]] = field(default_factory=list)  # after the key's depth

    def add(self, probe: passages.Probe, own: Tensor, dense: Tensor) -> None:
        """Both have log-probabilities: [steps, vocabulary]."""
        if probe.depth is None:
            self.agreed += (own.argmax(dim=1) == dense.argmax(dim=1)).tolist()
            self.divergences += (dense.exp() * (dense - own)).sum(dim=1).tolist()
        else:  # with true inputs, this holds exactly when greedy decoding would give the key
            digits = slice(-passages.KEY_DIGITS, None)
            self.found.append((probe.depth, own[digits].argmax(1).tolist() == probe.decoded[digits]))


def _selector(name: str, ratio: float, keys: Sequence[Tensor]) -> Selector:
    chosen = BASELINES[name]() if name in BASELINES else method.load(SparseConfig(name))
    return Selector(chosen, Budget(ratio), keys)


@torch.inference_mode()
def measure(
    stretches: Sequence[tuple[str, int]], ratios: Sequence[float], cache: Path
) -> dict[tuple[str, float], Score]:
    """By method and ratio, with dense attention first."""
    directory = weights.download()
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    sparse = [(name, ratio) for ratio in ratios for name in (*METHODS, *BASELINES)]
    contenders = [None, *(functools.partial(_selector, *each) for each in sparse)]
    scores = {each: Score() for each in (DENSE, *sparse)}
    for number, stretch in enumerate(stretches, 1):
        print(f"passage {number} of {len(stretches)}", file=sys.stderr)
        passage = passages.passage(tokenizer, *stretch)
        decoding = Decoding(passage, passages.prefill(model, passage, cache), contenders)
        for probe, answers in zip(passage.probes, decoding.run(model), strict=True):
            for score, own in zip(scores.values(), answers, strict=True):
                score.add(probe, own, answers[0])
    return scores
