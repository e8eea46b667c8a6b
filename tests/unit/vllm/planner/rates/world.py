"""An engine and a link that are only numbers, on a clock that the test moves."""

from tests.unit.vllm.planner.engine import BLOCK
from ucm_adapt.vllm.messages import LinkReading, Progress
from ucm_adapt.vllm.planner.groups import Group, GroupKind, Groups
from ucm_adapt.vllm.planner.rates.choice import Hit
from ucm_adapt.vllm.planner.rates.link import Link
from ucm_adapt.vllm.planner.rates.policy import LoadPolicy, PolicyOptions
from ucm_adapt.vllm.planner.rates.prefill_rate import PrefillRate

# A token has one byte here, so a rate in bytes is one in tokens too.
IN_FLIGHT = 4096
PREFILL = 20_000
LONG = 32_768

DENSE = Groups([Group(0, BLOCK, chunk_blocks=16)])
HYBRID = Groups([DENSE[0], Group(1, BLOCK, GroupKind.RECURRENT, skipped_tokens=lambda n: n - 1)])


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


def reading(seconds=0, tokens=0, *, rank=0, use=1, latest_read=-1, reads=()):
    """`use` is the share of the link's parallel reads that was in use."""
    sizes = {0: BLOCK}, IN_FLIGHT
    return LinkReading(rank, *sizes, seconds, seconds * use, tokens, latest_read, dict(reads))


def measure(link, tokens_per_s, seconds=12, **options):
    for _ in range(int(seconds * 8)):
        link.add(reading(1 / 8, tokens_per_s / 8, **options))


def hit(request_id="r", tokens=LONG, *, in_memory=0, rest=1, **fields):
    blocks = {0: (tokens - in_memory) // BLOCK}
    fields.setdefault("first_chunk", request_id.encode())
    return Hit(request_id, 0, in_memory, tokens, tokens + rest, blocks, **fields)


class World:
    """A policy whose rates have been measured, unless they are given as None."""

    def __init__(self, load, prefill=PREFILL, groups=DENSE, pool_tokens=10**7, may_prefetch=True):
        self.clock, self.link, self.prefill = Clock(), Link(1), PrefillRate()
        self.running = []  # the positions that the running requests have yet to prefill
        options = PolicyOptions(pool_tokens // BLOCK, IN_FLIGHT, may_prefetch)
        self.policy = LoadPolicy(
            groups, self.prefill, self.link, lambda: self.running, options, self.clock
        )
        self._reads = {}
        if load is not None:
            measure(self.link, load)
        for start in range(0, LONG if prefill else 0, 4096):
            self.prefill.add([range(start, start + 4096)], 4096 / prefill)

    def end_of(self, hit, **queue):
        return self.policy.offer(hit, **queue).end

    def start(self, hit):
        """Offers the hit, and starts the load. Returns the offer."""
        offer = self.policy.offer(hit)
        if offer is not None and offer.end:
            self.policy.on_started(offer.load, offer.is_speed_check)
            self.link.start(hit.request_id, hit.first_chunk, offer.load.blocks, is_prefetch=False)
            (self._reads[hit.request_id],) = self.link.take()
        return offer

    def progress(self, **pending):
        """Reports the share of each of these loads that is still to come. The others are done."""
        reads = {self._reads[id].id: Progress(share, 0, 1) for id, share in pending.items()}
        latest = max(read.id for read in self._reads.values())
        self.link.add(reading(latest_read=latest, reads=reads))
