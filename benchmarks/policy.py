"""A trace through real Cache stages, driven as vLLM drives them: policy.py TRACE CAPACITY...

`ucm-adapt replay` runs a policy alone. This adds what surrounds it in a server.
"""

import argparse
import hashlib
import tempfile
import time
from collections import OrderedDict
from contextlib import ExitStack
from pathlib import Path

from ucm_adapt.store import Memory, Partition, Store, StoreConfig, Use
from ucm_adapt.tools.replay.reader import ID_BYTES, read_chains

PAGE = 4096
MEMORY = Memory.from_buffer(bytearray(8), [8])
ATTENTION, STATES = Partition(bytes(16), 0), Partition(bytes(16), 1)
SETUPS = {
    "one rank": {},
    "two ranks, both needed": {"ranks": 2},
    "behind an engine's cache of half the size": {"engine_share": 0.5},
    "with states, before files": {"states": True, "files": True},
    "with states": {"states": True},
}


def found(stores, partition, hashes):
    tasks = [store.lookup(partition, hashes, timeout=60) for store in stores]
    for task in tasks:
        task.wait()
    return [
        all(each == 1 for each in ranks)
        for ranks in zip(*(t.outcomes() for t in tasks), strict=True)
    ]


def leading(flags):
    return [*flags, False].index(False)


def run(chains, policy, capacity, ranks=1, engine_share=0.0, states=False, files=False):
    """The share of block uses that memory serves, and microseconds of the caller's for each."""
    engine = OrderedDict()
    hits = spent = 0
    with ExitStack() as stack:
        config = StoreConfig(
            [stack.enter_context(tempfile.TemporaryDirectory())] if files else (),
            store_pipeline="Cache|Posix" if files else "Cache",
            cache_policy=policy,
            cache_buffer_capacity_gb=capacity * PAGE / 2**30,
            io_direct=False,
        )
        stores = [stack.enter_context(Store(config)) for _ in range(ranks)]
        for chain in chains:
            local = leading(block in engine for block in chain)
            end = local + leading(found(stores, ATTENTION, chain[local:]))
            if states:
                kept = found(stores, STATES, chain[:end])
                end = max((i + 1 for i in range(end) if kept[i]), default=0)
            hits += end - local
            moves = [(Store.load, ATTENTION, local, end), (Store.dump, ATTENTION, end, len(chain))]
            if states:
                moves.insert(1, (Store.load, STATES, max(end - 1, 0), end))
                moves.append((Store.dump, STATES, max(len(chain) - 1, end), len(chain)))
            now = time.time_ns()
            for store in stores:
                store.touch(ATTENTION, chain[:local], Use(now))
            for move, group, first, last in moves:
                began = time.thread_time()
                arguments = group, chain[first:last], MEMORY, [0] * (last - first)
                tasks = [move(store, *arguments, use=Use(now, first)) for store in stores]
                spent += time.thread_time() - began
                for task in tasks:
                    task.wait()
            for block in reversed(chain):
                engine[block] = engine.pop(block, None)
            while len(engine) > engine_share * capacity:
                engine.popitem(last=False)
        if files:
            hits = stores[0].stats()["cache"].loaded_blocks
    uses = sum(map(len, chains))
    return hits / uses, spent / uses / ranks * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("capacities", type=int, nargs="+")
    parser.add_argument("--setup", action="append", choices=SETUPS, help="default: all")
    args = parser.parse_args()
    chains = [
        [hashlib.sha256(ids[at : at + ID_BYTES]).digest() for at in range(0, len(ids), ID_BYTES)]
        for ids in read_chains([args.trace], 512, lambda *_: None)
    ]
    for name in args.setup or SETUPS:
        setup = SETUPS[name]
        for capacity in args.capacities:
            lru, learned = (run(chains, policy, capacity, **setup) for policy in ("lru", "learned"))
            print(
                f"{name}, {capacity} blocks: lru {lru[0]:.4f}, learned {learned[0]:.4f}; "
                f"the caller spends {lru[1]:.1f} and {learned[1]:.1f} us a block",
                flush=True,
            )


if __name__ == "__main__":
    main()
