"""Runs one architecture's three starts, and decides their outcome."""

import re

import torch

from tests.architectures import starts
from tests.architectures.checkpoints import make_checkpoint
from tests.architectures.forks import Failure, Refusal, forked
from tests.architectures.overrides import LAUNCHES
from tests.architectures.results import COULD_NOT_RUN, FAILED, MATCHED, REFUSED

TOLERANCE = 1e-4  # The largest difference in a log-probability that still counts as a match.
_HIDDEN_WEIGHTS = r"\[ucm-adapt\] (.*outside state_dict.*)"


def try_architecture(architecture, directory):
    """Return the result as JSON values. The model, the store and the log stay in `directory`."""
    model, store, log = directory / "model", directory / "store", directory / "log"
    launch = LAUNCHES.get(architecture, {})
    store.mkdir()
    try:
        forked(log, make_checkpoint, architecture, model)
    except Failure as failure:
        return {"outcome": COULD_NOT_RUN, "reason": f"transformers: {failure}"}
    try:
        first = forked(log, starts.cold, model, launch, store)
    except Refusal as refusal:
        return {"outcome": REFUSED, "reason": str(refusal)}
    except Failure as failure:
        first = failure  # It is our failure only if the uncached start below succeeds.
    try:
        block_tokens, expected = forked(log, starts.uncached, model, launch)
    except Failure as failure:
        return {"outcome": COULD_NOT_RUN, "reason": f"vLLM: {failure}"}
    if isinstance(first, Failure):
        return {"outcome": FAILED, "reason": f"only with us: {first}"}
    try:
        replies, zeroed = forked(log, starts.restarted, model, launch, store)
    except Failure as failure:
        return {"outcome": FAILED, "reason": f"after the restart: {failure}"}

    figures = {
        "block_tokens": block_tokens,
        "hit_tokens": {name: reply.hit_tokens for name, reply in replies.items()},
        "gaps": {name: _gap(reply, expected[name]) for name, reply in replies.items()},
        "zeroed_gaps": {group: _gap(reply, expected["equal"]) for group, reply in zeroed.items()},
        "namespaces": starts.namespaces(store),
    }
    faults = list(_faults(**figures))
    if any(reply.hit_tokens for reply in (first, *expected.values())):
        faults.append("a prompt that had to be computed was not")
    # Record any weights that were found outside `state_dict`. A false find would change the
    # namespace id of a model that was already cached correctly.
    figures["hidden_weights"] = sorted(set(re.findall(_HIDDEN_WEIGHTS, log.read_text())))
    return {"outcome": FAILED if faults else MATCHED, "reason": "; ".join(faults), **figures}


def _gap(reply, expected):
    """The largest difference in a log-probability, or NaN if either reply has a NaN."""
    ours, theirs = reply.logprobs, expected.logprobs[: len(reply.logprobs)]
    # Both values can be -inf, and subtracting those would give NaN.
    return torch.where(ours == theirs, 0, ours - theirs).abs().max().item()


def _faults(block_tokens, hit_tokens, gaps, zeroed_gaps, namespaces):
    """Yield a sentence for each way in which the results fall short of a match."""
    if len(namespaces) != 1:
        yield f"the two starts made {len(namespaces)} namespaces"
    for name, blocks in starts.BLOCKS.items():
        stored = min(blocks, starts.BLOCKS["equal"]) * block_tokens
        if hit_tokens[name] != stored:
            yield f"the {name} prompt hit {hit_tokens[name]} tokens, not {stored}"
        if not gaps[name] <= TOLERANCE:
            yield f"the {name} prompt's answer is off by {gaps[name]:.2g}"
    for group, gap in zeroed_gaps.items():
        if gap <= TOLERANCE:
            yield f"zeroing the KV of group {group} does not show"
