"""Measures how far each method's answers are from those of dense attention."""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks import model as weights
from benchmarks.results import Row, at_least, at_most
from benchmarks.sparse import checkpoint, passages
from benchmarks.sparse.baselines import BASELINES
from benchmarks.sparse.decoding import Decoding
from benchmarks.sparse.timing import DENSE, METHODS
from ucm_adapt import tables
from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import Budget, SparseConfig
from ucm_adapt.sparse.selector import Selector
from ucm_adapt.tools.bench.workload import BenchError


@dataclass
class Score:
    """The samples of one method at one ratio.

    `agreed` and `divergences` have a sample for each token that continues a passage.
    """

    agreed: list[bool] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    # For each pass key, its depth and whether it was found.
    found: list[tuple[float, bool]] = field(default_factory=list)

    def add(self, probe: passages.Probe, logprobs: Tensor, dense: Tensor) -> None:
        """Adds a probe's samples. Both tensors are log-probabilities of [steps, vocabulary]."""
        if probe.depth is None:
            self.agreed += (logprobs.argmax(dim=1) == dense.argmax(dim=1)).tolist()
            self.divergences += (dense.exp() * (dense - logprobs)).sum(dim=1).tolist()
        else:
            # With teacher forcing, every digit is the most likely token exactly when greedy
            # decoding would give the key.
            digits = slice(-passages.KEY_DIGITS, None)
            self.found.append(
                (probe.depth, logprobs[digits].argmax(1).tolist() == probe.decoded[digits])
            )

    def found_at(self, depth: float | None = None) -> int:
        """Returns how many pass keys were found at `depth`, or at any depth."""
        return sum(is_found for at, is_found in self.found if depth in (at, None))

    def kept_of(self, dense: Score) -> int:
        """Returns how many of the pass keys that dense attention found were found here too."""
        return sum(
            ours[1] and theirs[1] for ours, theirs in zip(self.found, dense.found, strict=True)
        )

    @property
    def divergence(self) -> float:
        return statistics.fmean(self.divergences)


Scores = dict[tuple[str, float], Score]


def _selector(name: str, ratio: float, keys: Sequence[Tensor]) -> Selector:
    chosen = BASELINES[name]() if name in BASELINES else method.load(SparseConfig(name))
    return Selector(chosen, Budget(ratio), keys)


def _samples(
    model: PreTrainedModel, passage: passages.Passage, sparse: Sequence[tuple[str, float]]
) -> list[dict[str, list]]:
    """Returns the fields of a `Score` for dense attention, and then for each of `sparse`."""
    factories = [None, *(functools.partial(_selector, *each) for each in sparse)]
    kv, expected = passages.prefill(model, passage)
    results = Decoding(passage, kv, factories).run(model)
    if not torch.allclose(results[0][0], expected, atol=0.01):
        raise BenchError("the evaluation's dense attention differs from transformers'")
    scores = [Score() for _ in factories]
    for probe, answers in zip(passage.probes, results, strict=True):
        for score, logprobs in zip(scores, answers, strict=True):
            score.add(probe, logprobs, answers[0])
    return [vars(score) for score in scores]


@torch.inference_mode()
def measure(excerpts: Sequence[tuple[str, int]], ratios: Sequence[float]) -> Scores:
    """Returns the score of each method and ratio, with dense attention's first."""
    directory = weights.download()
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    sparse = [(name, ratio) for ratio in ratios for name in (*METHODS, *BASELINES)]
    scores = {each: Score() for each in (DENSE, *sparse)}
    for number, excerpt in enumerate(excerpts, 1):
        print(f"passage {number} of {len(excerpts)}", file=sys.stderr)
        passage = passages.passage(tokenizer, *excerpt)
        work = functools.partial(_samples, model, passage, sparse)
        samples = checkpoint.cached((directory, passage, sparse), work)
        for score, fields in zip(scores.values(), samples, strict=True):
            for name, values in fields.items():
                getattr(score, name).extend(values)
    return scores


def table(scores: Scores) -> str:
    dense = scores[DENSE]
    depths = " / ".join(f"{depth:.0%}" for depth in passages.DEPTHS)
    heading = ["`sparse_ratio`", "Method", "Same next token", "KL divergence"]
    heading += [f"Pass keys of {len(dense.found)}", f"Of dense attention's {dense.found_at()}"]
    rows = [[*heading, f"At depths {depths}"]]
    for (name, ratio), score in scores.items():
        next_tokens = f"{statistics.fmean(score.agreed):.1%}", f"{score.divergence:.4f}"
        pass_keys = str(score.found_at()), str(score.kept_of(dense))
        by_depth = " / ".join(str(score.found_at(depth)) for depth in passages.DEPTHS)
        rows.append([f"{ratio:g}", name, *next_tokens, *pass_keys, by_depth])
    return tables.markdown(rows)


def curves(scores: Scores) -> dict[str, dict[tuple[str, float], float]]:
    return {
        "KL divergence from dense attention": {
            each: score.divergence for each, score in scores.items() if each != DENSE
        },
        "Share of pass keys found": {
            each: score.found_at() / len(score.found) for each, score in scores.items()
        },
    }


def targets(scores: Scores, ratio: float) -> list[Row]:
    baselines, dense = [scores[name, ratio] for name in BASELINES], scores[DENSE]
    lowest = min(score.divergence for score in baselines)
    to_beat = max(score.found_at() for score in baselines) + 1
    rows = []
    for name in METHODS:
        score = scores[name, ratio]
        rows += [
            Row(f"{name}, KL", "nats", score.divergence, "best baseline", lowest, at_most(1)),
            Row(name, "keys", score.found_at(), "one more than a baseline", to_beat, at_least(1)),
        ]
    best = max(scores[name, ratio].kept_of(dense) for name in METHODS)
    return [*rows, Row("The best method", "keys", best, "dense", dense.found_at(), at_least(0.9))]
