"""The two runs: one has seeded prompts stored, and the other requires that they are reused.

Nothing is kept between them. A replay gets its uncached answers from the same server, by salting
the prompts.
"""

from __future__ import annotations

import itertools
import math
import random
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ucm_adapt.metrics import catalogue
from ucm_adapt.tools.verify.answers import Choice, distance
from ucm_adapt.tools.verify.client import ANSWER_TOKENS, Client, Counts
from ucm_adapt.tools.verify.report import Check, Report

# Token ids that every vocabulary has.
_TOKENS = range(32, 200)
# No hit has to cover the last so many, since a draft model's KV looks ahead.
_COMPUTED_TOKENS = 8
# A few runs show less than the whole of the variation.
_MARGIN = 3
# Beyond this much variation, wrong KV could pass for rounding.
_MOST_VARIATION = 0.3
# Counts reach the metrics after the answer does, and saves later still.
QUIET_S = 1.0
_POLL_S = 0.1
_SAVES = catalogue.SAVE_BLOCKS, catalogue.DROPPED_BLOCKS
_REQUESTS = catalogue.QUERY_TOKENS, catalogue.LOAD_BLOCKS


@dataclass
class Trial:
    client: Client
    model: str
    seed: int
    prompts: int
    tokens: int  # in each
    tolerance: float  # the least difference in a log-probability that counts
    progress: Callable[[float, str], None]
    quiet_s: float = field(default_factory=lambda: QUIET_S)
    answer_tokens: int = ANSWER_TOKENS

    def store(self) -> Report:
        before = self.client.counts()
        self._ask("prompt", 0, 0.9)
        self.progress(0.9, "waiting for the saves")
        change = self._settled(before, _REQUESTS)
        was_stored = self._is_whole_hit(change)
        if not was_stored:
            # With the prompts in its own cache, an engine has nothing to save if all is well.
            patience = 0 if change[catalogue.LOCAL_HIT_TOKENS] else self.client.timeout
            change = self._settled(before, _SAVES, patience if self._has_blocks(change) else 0)
        report = self._report(change, replay=False)
        report.checks.append(self._saves(change, was_stored, report.tiers))
        return report

    def replay(self) -> Report:
        before = self.client.counts()
        cached = self._ask("replay", 0, 0.25)
        change = self._settled(before, _REQUESTS)
        report = self._report(change, replay=True)
        report.checks += [self._hits(change), self._loads(change, report.tiers)]
        report.checks.append(self._answers(cached, report))
        return report

    def _prompt(self, index: int) -> list[int]:
        # Of the generator's methods, only this one gives the same on every release of Python.
        draw = random.Random(f"{self.seed} {index}").random
        return [_TOKENS[int(draw() * len(_TOKENS))] for _ in range(self.tokens)]

    def _ask(
        self, label: str, start: float, end: float, salt: str | None = None, together: bool = False
    ) -> list[list[Choice]]:
        def ask(index: int) -> list[Choice]:
            self.progress(start + (end - start) * index / self.prompts, f"{label} {index + 1}")
            return self.client.complete(self.model, self._prompt(index), salt, self.answer_tokens)

        if not together:
            return list(map(ask, range(self.prompts)))
        with ThreadPoolExecutor(min(self.prompts, 8)) as pool:
            return list(pool.map(ask, range(self.prompts)))

    def _settled(
        self, before: Counts, names: Sequence[str], patience: float | None = None, rounds: int = 1
    ) -> Counts:
        """The change in every count, once one of `names` has moved and all have come to rest.

        With other clients about they never rest, and waiting only counts more of theirs.
        """
        started = moved_at = time.monotonic()
        patience = 10 * self.quiet_s if patience is None else patience
        seen = [0.0 for _ in names]
        while True:
            change = {name: now - before[name] for name, now in self.client.counts().items()}
            if (latest := [change[name] for name in names]) != seen:
                seen, moved_at = latest, time.monotonic()
            waited = time.monotonic() - started
            quiet = waited if self._others(change, rounds) else time.monotonic() - moved_at
            at_rest = quiet >= self.quiet_s and (any(seen) or waited >= patience)
            if at_rest or waited >= self.client.timeout:
                return change
            time.sleep(_POLL_S)

    def _report(self, change: Counts, replay: bool) -> Report:
        report = Report(self.client.url, self.model, self.seed, replay)
        tiers = {
            name: int(change[tier.loaded_blocks if replay else tier.dumped_blocks])
            for name, tier in catalogue.TIERS.items()
        }
        if replay:  # memory also counts the blocks that it has only just read ahead
            shared = sum(tiers.values()) - tiers["cache"]
            tiers["cache"] = min(tiers["cache"], int(change[catalogue.LOAD_BLOCKS]) - shared)
        report.tiers = {name: blocks for name, blocks in tiers.items() if blocks > 0}
        report.figures = {
            "prompt_tokens": self.prompts * self.tokens,
            "other_requests_tokens": self._others(change),
            "hit_tokens": int(change[catalogue.HIT_TOKENS]),
            "local_hit_tokens": int(change[catalogue.LOCAL_HIT_TOKENS]),
            "loaded_blocks": int(change[catalogue.LOAD_BLOCKS]),
            "saved_blocks": int(change[catalogue.SAVE_BLOCKS]),
        }
        return report

    def _others(self, change: Counts, rounds: int = 1) -> int:
        """Other clients' prompt tokens. Every one of them may have been a hit."""
        return max(int(change[catalogue.QUERY_TOKENS]) - rounds * self.prompts * self.tokens, 0)

    def _has_blocks(self, change: Counts) -> bool:
        return change[catalogue.QUERY_BLOCKS] > 0

    def _is_whole_hit(self, change: Counts) -> bool:
        if (hit := change[catalogue.HIT_TOKENS]) <= 0:
            return False
        block = math.ceil(hit / max(change[catalogue.HIT_BLOCKS], 1))
        blocks = max((self.tokens - _COMPUTED_TOKENS) // block, 1)
        return hit - self._others(change) >= self.prompts * min(blocks * block, self.tokens - 1)

    def _saves(self, change: Counts, was_stored: bool, tiers: dict[str, int]) -> Check:
        saved, dropped = (int(change[name]) for name in _SAVES)
        if dropped:
            return Check(
                "saves", False, f"{dropped} blocks were dropped: the server's log says why"
            )
        if was_stored:
            return Check("saves", True, "the prompts were already stored")
        if set(tiers) == {"cache"}:
            return Check(
                "saves", False, "no new block left the server's memory", ": try another --seed"
            )
        if saved:
            whose = ", other requests' among them" if self._others(change) else ""
            return Check("saves", True, f"{saved} blocks were saved{whose}")
        if not self._has_blocks(change):
            why = "the metrics show no whole block: raise --prompt-tokens, or check --metrics-url"
        elif change[catalogue.LOCAL_HIT_TOKENS]:
            why = "the engine has seen these prompts, so try another --seed"
        else:
            why = "does it only load, as a kv_consumer does, or skip prompts as short as these?"
        return Check("saves", False, "nothing was saved", f": {why}")

    def _hits(self, change: Counts) -> Check:
        sent, hit = self.prompts * self.tokens, int(change[catalogue.HIT_TOKENS])
        found = f"{hit} of {sent} prompt tokens came from the store"
        if self._is_whole_hit(change):
            return Check("hits", True, found)
        if others := self._others(change):
            why = f"{others} tokens of other requests were counted too, so use a drained server"
        elif local := int(change[catalogue.LOCAL_HIT_TOKENS]):
            why = f"{local} were in the engine's own cache, so restart it or use another host"
        elif not change[catalogue.QUERY_TOKENS]:
            why = "the metrics show no request, so are they this server's?"
        else:
            why = "store them first, with the same options, and see `ucm-adapt store explain`"
        return Check("hits", False, found, f"; {why}")

    def _loads(self, change: Counts, tiers: dict[str, int]) -> Check:
        loaded, short = int(change[catalogue.LOAD_BLOCKS]), int(change[catalogue.FAILED_LOADS])
        detail = f"{loaded} blocks were loaded, and {short} loads fell short"
        if set(tiers) == {"cache"}:
            why = "all from the server's own memory, so restart it or use another host"
            return Check("loads", False, f"{loaded} blocks were loaded, but {why}")
        return Check("loads", loaded > 0 and not short, detail)

    def _answers(self, cached: Sequence[list[Choice]], report: Report) -> Check:
        """The engine's rounding depends on the batch, and on where in a prompt it starts."""
        before, salt = self.client.counts(), secrets.token_hex(16)
        alone = self._ask("uncached", 0.25, 0.5, salt)
        batched = self._ask("uncached in a batch", 0.5, 0.75, secrets.token_hex(16), together=True)
        change = self._settled(before, _REQUESTS, rounds=2)
        resumed = self._ask("from the engine's own cache", 0.75, 1, salt)
        runs = list(zip(alone, batched, resumed, strict=True))
        variation = max(distance(*pair) for run in runs for pair in itertools.combinations(run, 2))
        difference = max(map(distance, cached, alone))
        allowed = max(_MARGIN * variation, self.tolerance)
        for name, value in ("difference", difference), ("variation", variation):
            report.figures[name] = value if math.isfinite(value) else None

        hits = change[catalogue.HIT_TOKENS] + change[catalogue.LOCAL_HIT_TOKENS]
        if hits > self._others(change, rounds=2):
            why = "cache_salt is ignored, or a prefill server is in front: give the decoder's URL"
            return Check("answers", False, f"no uncached answer to compare: {why}")
        if variation > max(_MOST_VARIATION, self.tolerance):
            return Check(
                "answers", False, f"uncached runs vary by {variation:.2g}: too much to tell"
            )
        detail = (
            f"log-probabilities differ by {difference:.3g} from an uncached run's; "
            f"such runs vary by {variation:.2g}, and {allowed:.3g} is allowed"
        )
        return Check("answers", difference <= allowed, detail)
