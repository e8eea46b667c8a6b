"""Restarts a real engine on a store, and compares its hits with a run that has no connector."""

import re
from collections import defaultdict

from tests.block_files import block_files, forge_zeroed_kv, group_of
from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.models import prompt
from tests.engines.support.llm import generate, running_llm
from ucm_adapt.store import Outcome

ANSWER_TOKENS = 3


def caches_of(llm, unread=()):
    """Divides the stored layers into caches: the layers of one group that differ only in number.

    The result maps (group, name) to the indices of those layers' parts in the group's files.
    """
    caches = defaultdict(list)
    for group, shard in llm.transfers._shards.by_group.items():
        for part, layer in enumerate(shard.layers if set(unread).isdisjoint(shard.layers) else ()):
            caches[group, re.sub(r"\.\d+\b", ".N", layer)].append(part)
    return caches


def check_restart(model, store, hit_tokens=96, settings=(), unread=(), replays=False, **llm_args):
    """A restarted engine has to hit and match an uncached run, unless any one cache is zeroed.

    Each prompt has `hit_tokens`, rounded up to whole blocks, and a few more to compute. Returns the
    names of the caches, so that a test can assert that none is missing.

    The groups of the `unread` layers are not zeroed, since nothing reads them after a hit. A model
    that `replays` only approximates its window after any hit, so it has to match vLLM's own hit.
    """
    with running_llm(model, store, settings, **llm_args) as cold:
        blocks, caches = -(-hit_tokens // cold.alignment), caches_of(cold, unread)
        sound, *others = (
            prompt(blocks * cold.alignment + 5, seed) for seed in range(1 + len(caches))
        )
        zeroed, forged = dict(zip(caches, others, strict=True)), []
        assert cold.ask(sound, 1)[1] == 0
        for (group, name), tokens in zeroed.items():
            before = set(block_files(store))
            assert cold.ask(tokens, 1)[1] == 0
            written = set(block_files(store)) - before
            forged += [(path, caches[group, name]) for path in written if group_of(path) == group]
    for path, parts in forged:
        forge_zeroed_kv(path, parts)

    with in_process(model, **llm_args) as uncached:
        for tokens in (sound, *others) if replays else ():
            generate(uncached, tokens, 1)
        expected = {
            tuple(tokens): generate(uncached, tokens, ANSWER_TOKENS) for tokens in (sound, *others)
        }

    with running_llm(model, store, settings, **llm_args) as restarted:
        answer, hits = restarted.ask(sound, ANSWER_TOKENS)
        assert hits == blocks
        assert answer.matches(expected[tuple(sound)]), (answer, expected[tuple(sound)])
        for cache, tokens in zeroed.items():
            answer, hits = restarted.ask(tokens, ANSWER_TOKENS)
            assert hits == blocks
            assert not answer.matches(expected[tuple(tokens)]), f"zeros in {cache} went unseen"
        assert set(restarted.transfers.load_counts) == {Outcome.OK}
    return sorted({name for _, name in caches})
