"""The two runs of `ucm-adapt verify`: one stores prompts, and the other requires their reuse.

No state is kept between the runs. The prompts are generated from a seed, and the replay gets the
uncached answers that it compares with from the same server, by sending a random `cache_salt`.
"""

from __future__ import annotations

import itertools
import math
import random
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ucm_adapt.metrics import catalogue
from ucm_adapt.tools.output.progress import Progress
from ucm_adapt.tools.verify.answers import GeneratedToken, distance
from ucm_adapt.tools.verify.client import ANSWER_TOKENS, Client, Counts
from ucm_adapt.tools.verify.report import Check, Report

# Prompts are drawn from these token ids, which every vocabulary has.
_TOKEN_IDS = range(32, 200)
# A hit need not cover this many tokens at the end of a prompt, because a draft model's KV depends
# on the tokens that follow.
_UNCACHED_TAIL_TOKENS = 8
# A cached answer may differ by this multiple of the variation between uncached runs, because a few
# runs underestimate that variation.
_VARIATION_FACTOR = 3
# If uncached runs vary by more than this, wrong KV cannot be told from rounding.
_MAX_VARIATION = 0.3
# The counters are read once they have not changed for this long. A request is counted after its
# answer has been sent, and its saves later still.
QUIET_S = 1.0
_POLL_S = 0.1
_SAVE_COUNTERS = catalogue.SAVE_BLOCKS, catalogue.DROPPED_BLOCKS
_REQUEST_COUNTERS = catalogue.QUERY_TOKENS, catalogue.LOAD_BLOCKS
_DECLINED_ADVICE = (
    "; it expected to compute them sooner (see ucm:storage_too_slow), so to verify them, "
    "start it with load_policy: always"
)


@dataclass
class Verification:
    """Sends `prompts` seeded prompts to a server, and judges the change in its metrics."""

    client: Client
    model: str
    seed: int
    prompts: int
    # The length of each prompt.
    tokens: int
    # A difference in a log-probability up to this value always passes.
    tolerance: float
    progress: Progress
    quiet_s: float = field(default_factory=lambda: QUIET_S)
    answer_tokens: int = ANSWER_TOKENS

    def store(self) -> Report:
        """The first run: sends the prompts, and checks that their blocks are saved."""
        before = self.client.counts()
        self._send_prompts("prompt", 0, 0.9)
        self.progress(0.9, "waiting for the saves")
        delta = self._await_counters(before, _REQUEST_COUNTERS)
        was_stored = self._is_full_hit(delta)
        if not was_stored:
            # A save is awaited only if one is due. None is due if the prompts have no whole block,
            # and none may be if they were a local or a declined hit, and so have been seen before.
            were_seen = delta[catalogue.LOCAL_HIT_TOKENS] or delta[catalogue.DECLINED_TOKENS]
            expects_saves = self._has_blocks(delta) and not were_seen
            first_change_s = self.client.timeout if expects_saves else 0
            delta = self._await_counters(before, _SAVE_COUNTERS, first_change_s)
        report = self._report(delta, replay=False)
        report.checks.append(self._check_saves(delta, was_stored, report.tiers))
        return report

    def replay(self) -> Report:
        """The second run: sends the same prompts, and checks their hits, loads and answers."""
        before = self.client.counts()
        cached = self._send_prompts("replay", 0, 0.25)
        delta = self._await_counters(before, _REQUEST_COUNTERS)
        report = self._report(delta, replay=True)
        report.checks += [self._check_hits(delta), self._check_loads(delta, report.tiers)]
        report.checks.append(self._check_answers(cached, report))
        return report

    def _prompt(self, index: int) -> list[int]:
        # `random()` is the only method whose sequence is the same on every release of Python.
        draw = random.Random(f"{self.seed} {index}").random
        return [_TOKEN_IDS[int(draw() * len(_TOKEN_IDS))] for _ in range(self.tokens)]

    def _send_prompts(
        self,
        label: str,
        start: float,
        end: float,
        salt: str | None = None,
        concurrently: bool = False,
    ) -> list[list[GeneratedToken]]:
        """Returns each prompt's answer, and moves the progress bar from `start` to `end`."""

        def send(index: int) -> list[GeneratedToken]:
            self.progress(start + (end - start) * index / self.prompts, f"{label} {index + 1}")
            return self.client.complete(self.model, self._prompt(index), salt, self.answer_tokens)

        if not concurrently:
            return list(map(send, range(self.prompts)))
        with ThreadPoolExecutor(min(self.prompts, 8)) as pool:
            return list(pool.map(send, range(self.prompts)))

    def _await_counters(
        self,
        before: Counts,
        names: Sequence[str],
        first_change_s: float | None = None,
        rounds: int = 1,
    ) -> Counts:
        """Waits until the counters in `names` settle, and returns every counter's change.

        They have settled once one of them has changed and then none has for `quiet_s`. If none
        changes within `first_change_s`, the wait ends too. `rounds` is how many times the prompts
        were sent since `before`. If other clients are active, the counters never settle and a
        longer wait only counts more of their requests, so the wait ends after `quiet_s`.
        """
        started = changed_at = time.monotonic()
        first_change_s = 10 * self.quiet_s if first_change_s is None else first_change_s
        seen = [0.0 for _ in names]
        while True:
            delta = {name: now - before[name] for name, now in self.client.counts().items()}
            if (latest := [delta[name] for name in names]) != seen:
                seen, changed_at = latest, time.monotonic()
            waited = time.monotonic() - started
            quiet = (
                waited
                if self._other_clients_tokens(delta, rounds)
                else time.monotonic() - changed_at
            )
            is_settled = quiet >= self.quiet_s and (any(seen) or waited >= first_change_s)
            if is_settled or waited >= self.client.timeout:
                return delta
            time.sleep(_POLL_S)

    def _report(self, delta: Counts, replay: bool) -> Report:
        report = Report(self.client.url, self.model, self.seed, replay)
        tiers = {
            name: int(delta[tier.loaded_blocks if replay else tier.dumped_blocks])
            for name, tier in catalogue.TIERS.items()
        }
        # The memory tier also counts a block that it has just prefetched from storage. Such a block
        # is credited to storage only.
        if replay:
            shared = sum(tiers.values()) - tiers["cache"]
            tiers["cache"] = min(tiers["cache"], int(delta[catalogue.LOAD_BLOCKS]) - shared)
        report.tiers = {name: blocks for name, blocks in tiers.items() if blocks > 0}
        report.figures = {
            "prompt_tokens": self.prompts * self.tokens,
            "other_requests_tokens": self._other_clients_tokens(delta),
            "hit_tokens": int(delta[catalogue.HIT_TOKENS]),
            "local_hit_tokens": int(delta[catalogue.LOCAL_HIT_TOKENS]),
            "loaded_blocks": int(delta[catalogue.LOAD_BLOCKS]),
            "saved_blocks": int(delta[catalogue.SAVE_BLOCKS]),
            "declined_tokens": _declined_tokens(delta),
        }
        return report

    def _other_clients_tokens(self, delta: Counts, rounds: int = 1) -> int:
        """Returns the prompt tokens that other clients sent. Any of those may have been a hit."""
        return max(int(delta[catalogue.QUERY_TOKENS]) - rounds * self.prompts * self.tokens, 0)

    def _has_blocks(self, delta: Counts) -> bool:
        """Returns whether the prompts are long enough to hold a whole block."""
        return delta[catalogue.QUERY_BLOCKS] > 0

    def _is_full_hit(self, delta: Counts) -> bool:
        """Returns whether every whole block of every prompt came from the store.

        The server does not report its block size, so that is derived from the hit counters.
        """
        if (hit := delta[catalogue.HIT_TOKENS]) <= 0:
            return False
        block_tokens = math.ceil(hit / max(delta[catalogue.HIT_BLOCKS], 1))
        blocks = max((self.tokens - _UNCACHED_TAIL_TOKENS) // block_tokens, 1)
        return hit - self._other_clients_tokens(delta) >= self.prompts * min(
            blocks * block_tokens, self.tokens - 1
        )

    def _check_saves(self, delta: Counts, was_stored: bool, tiers: dict[str, int]) -> Check:
        saved, dropped = (int(delta[name]) for name in _SAVE_COUNTERS)
        if dropped:
            return Check(
                "saves", False, f"{dropped} blocks were dropped: the server's log says why"
            )
        if was_stored:
            return Check("saves", True, "the prompts were already stored")
        if not saved and delta[catalogue.DECLINED_TOKENS] and not self._other_clients_tokens(delta):
            return Check("saves", True, "the prompts were already stored, and their loads declined")
        if set(tiers) == {"cache"}:
            return Check(
                "saves", False, "no new block left the server's memory", ": try another --seed"
            )
        if saved:
            caveat = ", other requests' among them" if self._other_clients_tokens(delta) else ""
            return Check("saves", True, f"{saved} blocks were saved{caveat}")
        if not self._has_blocks(delta):
            cause = "the metrics show no whole block: raise --prompt-tokens, or check --metrics-url"
        elif delta[catalogue.LOCAL_HIT_TOKENS]:
            cause = "the engine has seen these prompts, so try another --seed"
        else:
            cause = "does it only load, as a kv_consumer does, or skip prompts as short as these?"
        return Check("saves", False, "nothing was saved", f": {cause}")

    def _check_hits(self, delta: Counts) -> Check:
        sent = self.prompts * self.tokens
        hit = int(delta[catalogue.HIT_TOKENS] - delta[catalogue.ENDED_TOKENS])
        found = f"{max(hit, 0)} of {sent} prompt tokens came from the store"
        if declined := _declined_tokens(delta):
            found += f", and the server declined to load {declined} more that it has"
            return Check("hits", False, found, _DECLINED_ADVICE)
        if self._is_full_hit(delta):
            return Check("hits", True, found)
        if others := self._other_clients_tokens(delta):
            cause = f"{others} tokens of other requests were counted too, so use a drained server"
        elif local := int(delta[catalogue.LOCAL_HIT_TOKENS]):
            cause = f"{local} were in the engine's own cache, so restart it or use another host"
        elif not delta[catalogue.QUERY_TOKENS]:
            cause = "the metrics show no request, so are they this server's?"
        else:
            cause = "store them first, with the same options, and see `ucm-adapt store explain`"
        return Check("hits", False, found, f"; {cause}")

    def _check_loads(self, delta: Counts, tiers: dict[str, int]) -> Check:
        loaded, failed_loads = int(delta[catalogue.LOAD_BLOCKS]), int(delta[catalogue.FAILED_LOADS])
        detail = f"{loaded} blocks were loaded, and {failed_loads} loads fell short"
        if _declined_tokens(delta):
            detail += "; a declined load is not a failed one"
        elif set(tiers) == {"cache"}:
            cause = "all from the server's own memory, so restart it or use another host"
            return Check("loads", False, f"{loaded} blocks were loaded, but {cause}")
        return Check("loads", loaded > 0 and not failed_loads, detail)

    def _check_answers(self, cached: Sequence[list[GeneratedToken]], report: Report) -> Check:
        """Compares the `cached` answers with uncached ones, allowing for the engine's rounding.

        Rounding depends on the batch, and on the position at which the computation of a prompt
        starts. So the prompts are run three more times without the store: alone, in a batch, and
        resumed from the engine's own prefix cache. The largest distance between those runs is the
        variation to allow for.
        """
        before, salt = self.client.counts(), secrets.token_hex(16)
        alone = self._send_prompts("uncached", 0.25, 0.5, salt)
        batched = self._send_prompts(
            "uncached in a batch", 0.5, 0.75, secrets.token_hex(16), concurrently=True
        )
        delta = self._await_counters(before, _REQUEST_COUNTERS, rounds=2)
        resumed = self._send_prompts("from the engine's own cache", 0.75, 1, salt)
        runs = list(zip(alone, batched, resumed, strict=True))
        variation = max(distance(*pair) for run in runs for pair in itertools.combinations(run, 2))
        difference = max(map(distance, cached, alone))
        allowed = max(_VARIATION_FACTOR * variation, self.tolerance)
        for name, value in ("difference", difference), ("variation", variation):
            report.figures[name] = value if math.isfinite(value) else None

        hits = delta[catalogue.HIT_TOKENS] + delta[catalogue.LOCAL_HIT_TOKENS]
        if hits > self._other_clients_tokens(delta, rounds=2):
            cause = "cache_salt is ignored, or a prefill server is in front: give the decoder's URL"
            return Check("answers", False, f"no uncached answer to compare: {cause}")
        if variation > max(_MAX_VARIATION, self.tolerance):
            return Check(
                "answers", False, f"uncached runs vary by {variation:.2g}: too much to tell"
            )
        detail = (
            f"log-probabilities differ by {difference:.3g} from an uncached run's; "
            f"such runs vary by {variation:.2g}, and {allowed:.3g} is allowed"
        )
        return Check("answers", difference <= allowed, detail)


def _declined_tokens(delta: Counts) -> int:
    """Returns the stored tokens that the server computed by choice, before or during a load."""
    return int(delta[catalogue.DECLINED_TOKENS] + delta[catalogue.ENDED_TOKENS])
