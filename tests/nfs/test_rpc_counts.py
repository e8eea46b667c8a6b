"""Counts the RPCs that one prompt costs at TP 8, in each format. The run's summary shows them."""

import collections
import time

from tests.nfs.hosts import CHUNK_BLOCKS, NAMESPACE, Prompt, finished
from tests.waiting import until
from ucm_adapt.store import HealthConfig, Use

TOKENS, BLOCK_TOKENS, SHARDS = 4096, 16, 8
CHUNKS = TOKENS // BLOCK_TOKENS // CHUNK_BLOCKS
# Format 2 has a sixteenth of the files, but the cost of a directory is shared by fewer of them.
LEAST_GAIN = 10


def count_rpcs(host, directory, shards, top):
    """One client saves the shards, and another finds and loads them. Returns each step's RPCs."""
    # A store in use has its fan-out directories already.
    fans = [directory / top / NAMESPACE.hex() / name.hex()[:3] for name in shards[0].hashes]
    for path in (directory / top, fans[0].parent, *fans):
        path.mkdir(exist_ok=True)
        path.chmod(0o777)
    # The probe would add one call for each second that this slow guest takes.
    writer, reader = (host(store_health=HealthConfig(enabled=False)) for _ in range(2))
    counts = {}

    def step(name, client, work):
        before = client.calls()
        work()
        counts[name] = client.calls() - before

    def save():
        for shard in shards:
            writer.save(shard, use=Use(time.time_ns() - 3600 * 10**9))

    def find():
        task = reader.start_lookup(shards[0], [shard.partition for shard in shards], exact=False)
        assert finished(task).prefix() == shards[0].blocks

    def load():
        for shard in shards:
            reader.load(shard)
        # Each file's use is recorded in the background.
        files = SHARDS * len(shards[0].objects)
        until(lambda: reader.client.calls()["SETATTR"] >= files)

    step("save", writer.client, save)
    step("find", reader.client, find)
    step("load", reader.client, load)
    return counts


def test_chunks_need_a_tenth_of_the_rpcs_that_single_blocks_need(host, directory, version, report):
    totals = collections.Counter()
    for number in (1, 2):
        shards = [Prompt(CHUNKS, shard=shard, parts=(256,)) for shard in range(SHARDS)]
        if number == 1:
            shards = [shard.in_format_1() for shard in shards]
        for step, calls in count_rpcs(host, directory, shards, f"ucm-adapt-v{number}").items():
            totals[number] += calls.total()
            operations = ", ".join(f"{count:,} {name}" for name, count in calls.most_common())
            report(f"| {version} | {number} | {step} | {calls.total():,} | {operations} |")
    assert totals[2] * LEAST_GAIN <= totals[1]
