"""Plays vLLM's scheduler and the workers for a real `Planner`, over a real store on disk.

tests/engines shows that vLLM calls the planner in this way. These tests show what it then decides.
"""

import itertools
from collections import Counter

from tests.waiting import until, wait_for_lookups
from ucm_adapt.chain import TokenChain, owner_tag
from ucm_adapt.keys import Chain
from ucm_adapt.params import Params
from ucm_adapt.store import Chunk, ChunkPartition, Faults, Memory, Partition, Store, StoreConfig
from ucm_adapt.vllm.messages import Report
from ucm_adapt.vllm.planner.groups import Group, GroupKind, in_chunks
from ucm_adapt.vllm.planner.inputs import Inputs
from ucm_adapt.vllm.planner.options import PlannerOptions
from ucm_adapt.vllm.planner.planner import Planner

BLOCK = 16
NAMESPACE, FORMAT_1 = bytes(16), bytes([1]) * 16
# The planner never looks at a block's bytes.
_KV = Memory.from_buffer(bytearray(8), [8], chunk_blocks=16, block_tokens=BLOCK)


def full(index=0, shards=((0, 0),)):
    return Group(index, BLOCK, GroupKind.FULL_ATTENTION, shards)


def window(index, blocks, shards=((0, 0),)):
    return Group(index, BLOCK, GroupKind.SLIDING_WINDOW, shards, lambda n: n - blocks * BLOCK)


def state(index, shards=((0, 0),)):
    return Group(index, BLOCK, GroupKind.RECURRENT, shards, lambda n: n - 1)


def prompt(blocks, extra=5, first_token=0):
    """So many whole blocks, and `extra` tokens more."""
    return list(range(first_token, first_token + blocks * BLOCK + extra))


class Pool:
    """Makes up a block id for each position of a request, and counts the planner's pins."""

    def __init__(self, blocks):
        self.blocks = self.free_blocks = blocks
        self.pins = Counter()
        self.evicted = set()
        self.caches_states = True
        self._ids = {}

    def id_at(self, request_id, position, group=0):
        return self._ids.setdefault((request_id, group, position), len(self._ids) + 1)

    def ids(self, request_id, positions, group=0):
        return [self.id_at(request_id, position, group) for position in positions]

    def size(self):
        return self.blocks

    def free(self):
        return self.free_blocks

    def table(self, request_id, group, first, end=None):
        if end is None:
            end = 1 + max(at for *owner, at in self._ids if owner == [request_id, group])
        return self.ids(request_id, range(first, end), group)

    def is_cached(self, block_id, tokens):
        return self.caches_states

    def pin(self, block_ids):
        self.pins.update(block_ids)

    def unpin(self, block_ids):
        assert Counter(block_ids) <= self.pins, "a block was unpinned that had no pin"
        self.pins -= Counter(block_ids)

    def forget(self, block_ids):
        self.evicted |= block_ids


class Engine:
    def __init__(
        self, directory, groups, pool_blocks=1000, chunk_tokens=BLOCK, format_1=None, **options
    ):
        """In most tests a chunk is one block, so that they can place single blocks."""
        config = StoreConfig(
            [directory], io_direct=False, store_pipeline="Posix", lookup_timeout_ms=60_000
        )
        self.faults = Faults()
        self._lookups, self._writes = Store(config, faults=self.faults), Store(config)
        self.groups = in_chunks(groups, chunk_tokens)
        self.options = PlannerOptions(uses_chunks=True, **options)
        self.pool = Pool(pool_blocks)
        self.planner = Planner(
            self._lookups, self.pool, NAMESPACE, self.groups, self.options, None, format_1
        )
        self.tokens = {}

    def close(self):
        self.faults.heal()
        self._lookups.close(0)
        self._writes.close(0)

    # The scheduler's part.

    def add(self, request_id, tokens, *, may_load=True, salt=None, adapter=None, **params):
        self.tokens[request_id] = tokens = list(tokens)
        inputs = Inputs(tokens, salt, adapter=adapter)
        self.planner.add_request(request_id, inputs, may_load, Params(**params))

    def wait_for_lookups(self):
        wait_for_lookups(self.planner)

    def ask(self, request_id, local_hit=0):
        """Asks once, after storage has answered. None means that the planner defers the request."""
        for _ in range(2):  # asking can start one more lookup
            self.wait_for_lookups()
            match = self.planner.match(request_id, len(self.tokens[request_id]), local_hit)
            if match is not None:
                break
        return match

    def wait_for_match(self, request_id):
        return until(lambda: self.ask(request_id))

    def admit(self, request_id, local_hit=0):
        """Asks for a match and takes it, as vLLM does when the request fits."""
        match = self.ask(request_id, local_hit)
        self.planner.on_allocated(request_id)
        if match.tokens:
            self.planner.start_load(request_id, match)
        return match

    def step(self, request_id, start, end, in_flight=0, checkpoints=()):
        """Schedules the request's tokens from `start` to `end`, and returns the step's plan."""
        tokens = self.tokens[request_id]
        tokens += range(-1 - len(tokens), -1 - end, -1)  # generated ones, which no prompt has
        self.planner.on_scheduled(request_id, start - in_flight, start, end, checkpoints)
        return self.planner.build_plan({request_id: end - start})

    def plan(self):
        """The plan of a step in which nothing is scheduled."""
        return self.planner.build_plan({})

    def prefill(self, request_id, tokens, **request):
        """Computes a new request's prompt in one step, and returns the next step's plan."""
        self.add(request_id, tokens, **request)
        assert self.admit(request_id).tokens == 0
        first = self.step(request_id, 0, len(tokens))
        assert not first.saves
        return self.step(request_id, len(tokens), len(tokens) + 1)

    def status(self, request_id):
        return self.planner._requests[request_id].status

    # The workers' part.

    def report(self, **entries):
        self.planner.apply_report(Report(**entries))

    def write(self, saves):
        """Stores all the blocks of these saves, and reports that from every rank."""
        for save in saves:
            self._write(self.groups[save.run.group], save.run.chunks, save.run.owner)
            for _ in range(self.options.ranks):
                self.report(copied=[save.id], saved=[(save.id, save.run.blocks)])

    def store(self, tokens, positions, group=0, salt=None):
        """Stores the chunks that end with these blocks, as another server would have."""
        hashes, group = self.hashes(tokens, salt), self.groups[group]
        spans = [group.chunk_ending_at(position + 1) for position in positions]
        chunks = [Chunk(hashes[span[-1]], span.start, len(span)) for span in spans]
        self._write(group, chunks, owner_tag(salt))

    def store_in_format_1(self, tokens, positions, group=0):
        chain = Chain(FORMAT_1, BLOCK)
        chain.extend(tokens, len(tokens))
        hashes = [chain.hashes[position] for position in positions]
        for _, shard in self.groups[group].shards:
            partition = Partition(FORMAT_1, group, shard)
            assert self._writes.dump(partition, hashes, _KV, [0] * len(hashes)).wait(60)
        return hashes

    def put_in_memory(self, tokens, positions, rank=0):
        hashes = self.hashes(tokens)
        self.report(cache_changes=[(rank, [(0, hashes[at], True) for at in positions])])

    def hashes(self, tokens, salt=None):
        return TokenChain(tokens, salt).at_each(range(BLOCK, len(tokens) + 1, BLOCK))

    def _write(self, group, chunks, owner):
        slots = [0] * sum(chunk.blocks for chunk in chunks)
        for _, shard in group.shards:
            partition = ChunkPartition(NAMESPACE, group.index, shard, owner)
            assert self._writes.dump(partition, chunks, _KV, slots).wait(60)


def saved_ids(*plans):
    """The ids of the blocks that these plans save, in order."""
    saves = itertools.chain.from_iterable(plan.saves for plan in plans)
    return [block_id for save in saves for block_id in save.run.block_ids]


def saved_chunks(*plans, group=0):
    """The first and the end position of each chunk that these plans save in one group."""
    runs = [save.run for plan in plans for save in plan.saves if save.run.group == group]
    return [(span.start, span.stop) for run in runs for span in run.spans]
