"""Sends a trace through real memory tiers, as vLLM would: policy.py TRACE CAPACITY...

`ucm-adapt replay` runs an eviction policy alone. This script adds what surrounds the policy in a
server: several ranks, the engine's own prefix cache, a hybrid model's states, and files.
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

BLOCK_BYTES = 4096
MEMORY = Memory.from_buffer(bytearray(8), [8])
ATTENTION, STATES = Partition(bytes(16), 0), Partition(bytes(16), 1)
SETUPS = {
    "one rank": {},
    "two ranks, both needed": {"ranks": 2},
    "behind an engine's cache of half the size": {"engine_share": 0.5},
    "with states, before files": {"states": True, "files": True},
    "with states": {"states": True},
}


def found_on_every_rank(stores, partition, hashes):
    """Returns, for each hash, whether every rank's store has the block."""
    tasks = [store.lookup(partition, hashes, timeout=60) for store in stores]
    for task in tasks:
        task.wait()
    return [
        all(each == 1 for each in ranks)
        for ranks in zip(*(t.outcomes() for t in tasks), strict=True)
    ]


def count_leading_true(flags):
    return [*flags, False].index(False)


def run(chains, policy, capacity, ranks=1, engine_share=0.0, states=False, files=False):
    """Returns the share of block uses that hit in memory, and the caller's microseconds for each.

    `engine_share` is the size of the engine's prefix cache, as a share of `capacity`. With
    `states`, a hit has to end at a stored state, and a state is saved at the end of each prompt.
    """
    prefix_cache = OrderedDict()
    hits = caller_s = 0
    with ExitStack() as stack:
        config = StoreConfig(
            [stack.enter_context(tempfile.TemporaryDirectory())] if files else (),
            store_pipeline="Cache|Posix" if files else "Cache",
            cache_policy=policy,
            cache_buffer_capacity_gb=capacity * BLOCK_BYTES / 2**30,
            io_direct=False,
        )
        stores = [stack.enter_context(Store(config)) for _ in range(ranks)]
        for chain in chains:
            local = count_leading_true(block in prefix_cache for block in chain)
            end = local + count_leading_true(found_on_every_rank(stores, ATTENTION, chain[local:]))
            if states:
                has_state = found_on_every_rank(stores, STATES, chain[:end])
                end = max((i + 1 for i in range(end) if has_state[i]), default=0)
            hits += end - local
            transfers = [
                (Store.load, ATTENTION, local, end),
                (Store.dump, ATTENTION, end, len(chain)),
            ]
            if states:
                transfers.insert(1, (Store.load, STATES, max(end - 1, 0), end))
                transfers.append((Store.dump, STATES, max(len(chain) - 1, end), len(chain)))
            now = time.time_ns()
            for store in stores:
                store.touch(ATTENTION, chain[:local], Use(now))
            for transfer, group, first, last in transfers:
                began = time.thread_time()
                arguments = group, chain[first:last], MEMORY, [0] * (last - first)
                tasks = [transfer(store, *arguments, use=Use(now, first)) for store in stores]
                caller_s += time.thread_time() - began
                for task in tasks:
                    task.wait()
            # The prefix cache is an LRU that evicts a prompt's last block first, as vLLM's does.
            for block in reversed(chain):
                prefix_cache[block] = prefix_cache.pop(block, None)
            while len(prefix_cache) > engine_share * capacity:
                prefix_cache.popitem(last=False)
        if files:
            hits = stores[0].stats()["cache"].loaded_blocks
    uses = sum(map(len, chains))
    return hits / uses, caller_s / uses / ranks * 1e6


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
