"""`Store.lookup_prefix` on directories with holes, against a model that is a set of files.

A lookup reads no file, so the files here are empty. store/tests covers the other pipelines.
"""

import errno
import hashlib
import random
import time

import pytest

from ucm_adapt.store import ChunkPartition, Faults, Outcome, Partition, Store, StoreConfig

NAMESPACE = bytes(range(16))
CHUNK, SHARDS, CHUNKS = 16, 8, 40
BLOCKS = CHUNK * CHUNKS
HASHES = [hashlib.sha256(b"%d" % block).digest() for block in range(BLOCKS)]
CHECKED_CHUNKS = 8


class Shelf:
    """A store, and the set of its files. A file is (the chunk's end in blocks, its shard)."""

    def __init__(self, root, **settings):
        self.root, self.files, self.faults = root, set(), Faults()
        config = StoreConfig([root], store_pipeline="Posix", lookup_timeout_ms=60_000, **settings)
        self.store = Store(config, faults=self.faults)

    def hold(self, files):
        for file in self.files - files:
            self._path(*file).unlink()
        for file in files - self.files:
            self._path(*file).parent.mkdir(parents=True, exist_ok=True)
            self._path(*file).touch()
        self.files = set(files)

    def start(self, end=BLOCKS, first=0, shards=SHARDS, **options):
        partitions = [ChunkPartition(NAMESPACE, 0, shard) for shard in range(shards)]
        return self.store.lookup_prefix(
            partitions, HASHES[first:end], chunk_blocks=CHUNK, first=first, **options
        )

    def hit(self, end=BLOCKS, first=0, **options):
        """The position at which the hit ends."""
        task = self.start(end, first, **options)
        assert task.wait()
        found = task.prefix()
        assert task.outcomes()[found:] == [Outcome.MISSING] * (end - first - found)
        return first + found

    def is_complete(self, end, shards=SHARDS):
        return all((end, shard) in self.files for shard in range(shards))

    def true_hit(self, end=BLOCKS, first=0, shards=SHARDS):
        hit = first
        while (whole := (hit // CHUNK + 1) * CHUNK) <= end and self.is_complete(whole, shards):
            hit = whole
        tails = range(hit + 1, min(whole, end + 1))
        return max((tail for tail in tails if self.is_complete(tail, shards)), default=hit)

    def _path(self, end, shard):
        name = HASHES[end - 1].hex()
        return self.root / f"ucm-adapt-v2/{NAMESPACE.hex()}/{name[:3]}/{name}.0.{shard}.{'0' * 16}"


def prompt(blocks=BLOCKS, shards=SHARDS):
    """The files that a prompt of this many blocks leaves."""
    ends = {*range(CHUNK, blocks, CHUNK), blocks}
    return {(end, shard) for end in ends for shard in range(shards)}


def without(files, is_lost):
    """`is_lost` takes the number of a file's chunk, and its shard."""
    return {(end, shard) for end, shard in files if not is_lost((end - 1) // CHUNK, shard)}


@pytest.fixture
def shelf(tmp_path):
    shelf = Shelf(tmp_path)
    yield shelf
    shelf.faults.heal()
    shelf.store.close(0)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("stored", "asked", "hit"),
    [
        ([], 40, 0),
        ([5], 40, 5),
        ([32], 40, 32),
        ([37], 37, 37),
        ([37], 100, 37),
        ([37], 36, 32),
        ([35, 47, 41], 100, 47),
        ([35, 47, 41], 46, 41),
        ([37, 48], 40, 37),
        ([37, 50], 100, 50),
        ([BLOCKS], 0, 0),
        ([BLOCKS], BLOCKS, BLOCKS),
    ],
)
def test_a_hit_is_whole_chunks_and_the_longest_tail(shelf, exact, stored, asked, hit):
    shelf.hold(set().union(*map(prompt, stored)))
    assert shelf.hit(asked, exact=exact) == hit


def test_a_partition_of_format_1_has_a_file_for_each_block(shelf):
    for block in HASHES[:3]:
        path = shelf.root / f"ucm-adapt-v1/{NAMESPACE.hex()}/{block.hex()[:3]}/{block.hex()}.0.0"
        path.parent.mkdir(parents=True)
        path.touch()
    task = shelf.store.lookup_prefix(Partition(NAMESPACE), HASHES, tag="mine")
    assert task.wait() and task.prefix() == 3 and shelf.store.finished() == [task]


def evicted(rng):
    """Eviction takes the deepest chunks first, and each shard's file apart."""
    depth = rng.randrange(CHUNKS)
    ends = [depth + rng.randrange(rng.choice([2, 20])) for _ in range(SHARDS)]
    return lambda chunk, shard: chunk >= ends[shard]


def being_written(rng):
    """Each rank's writers have come to some chunk, and finish the eight before it in no order."""
    depth = rng.randrange(CHUNKS)
    return lambda chunk, shard: chunk >= depth or (chunk >= depth - 8 and rng.random() < 0.3)


def lost_by_a_rank(rng):
    rank, start = rng.randrange(SHARDS), rng.randrange(CHUNKS)
    lost = range(start, start + rng.randrange(SHARDS, CHUNKS))
    return lambda chunk, shard: shard == rank and chunk in lost


def lost_with_a_root(rng):
    """All shards of a chunk are in the same root."""
    lost = rng.sample(range(CHUNKS), 3)
    return lambda chunk, shard: chunk in lost


def deleted_at_random(rng):
    share = rng.choice([0.002, 0.02, 0.2])
    return lambda chunk, shard: rng.random() < share


def random_lookups(shelf, holes):
    """Yields the options of lookups, each on a store with other holes."""
    rng = random.Random(0)
    files = prompt().union(*(prompt(rng.randrange(1, BLOCKS)) for _ in range(30)))
    for _ in range(60):
        shelf.hold(without(sorted(files), holes(rng)))
        yield {}
        end = rng.randrange(BLOCKS)
        yield {"end": end, "first": rng.randrange(end // 2 + 1), "shards": rng.choice([1, 2, 5])}


USUAL_HOLES = [evicted, being_written, lost_by_a_rank, lost_with_a_root]


@pytest.mark.parametrize("holes", USUAL_HOLES)
def test_sampling_finds_the_usual_holes(shelf, holes):
    for lookup in random_lookups(shelf, holes):
        assert shelf.hit(**lookup, exact=False) == shelf.true_hit(**lookup)


@pytest.mark.parametrize("options", [{}, {"exact": False, "fresh": True}])
def test_an_exact_lookup_finds_every_hole(shelf, options):
    for lookup in random_lookups(shelf, deleted_at_random):
        assert shelf.hit(**lookup, **options) == shelf.true_hit(**lookup)


def test_sampling_misses_only_holes_that_are_far_from_the_end_of_the_hit(shelf):
    overlooked = 0
    for lookup in random_lookups(shelf, deleted_at_random):
        hit, truth = shelf.hit(**lookup, exact=False), shelf.true_hit(**lookup)
        assert hit >= truth
        overlooked += hit > truth
        near_end = max(lookup.get("first", 0), (hit // CHUNK - CHECKED_CHUNKS) * CHUNK)
        assert shelf.true_hit(**{**lookup, "first": near_end}) == hit
    assert overlooked


@pytest.mark.parametrize("chunks", [1, CHECKED_CHUNKS, CHECKED_CHUNKS + 1, CHUNKS])
def test_sampling_asks_about_one_shard_of_all_but_the_last_chunks(shelf, chunks):
    shelf.hold(prompt())
    assert shelf.hit(chunks * CHUNK, exact=False) == chunks * CHUNK
    assert shelf.faults.calls("stat") == chunks + min(chunks, CHECKED_CHUNKS) * (SHARDS - 1)


def test_a_miss_asks_about_one_file_for_the_first_chunk_and_for_each_of_its_tails(shelf):
    assert shelf.hit() == 0 and shelf.faults.calls("stat") == CHUNK


@pytest.mark.parametrize("exact", [True, False])
def test_each_block_is_counted_once(shelf, exact):
    shelf.hold(without(prompt(), lambda chunk, shard: chunk >= 20 and shard == 3))
    shelf.hold(shelf.files | prompt(323) | prompt(330))
    assert shelf.hit(BLOCKS - 3, exact=exact) == 330
    stats = shelf.store.stats()["posix"]
    assert (stats.lookup_blocks, stats.lookup_hits) == (BLOCKS - 3, 330)


@pytest.mark.parametrize("exact", [True, False])
def test_a_late_lookup_keeps_what_it_found(tmp_path, exact):
    shelf = Shelf(tmp_path, posix_lookup_concurrency=1)
    shelf.hold(prompt())
    shelf.faults.inject("stat", delay_ms=30)
    with shelf.store:
        task = shelf.start(shards=2, exact=exact, timeout=0.9)
        assert task.wait() and 0 < (found := task.prefix()) < BLOCKS
        assert task.counts() == {Outcome.OK: found, Outcome.EXPIRED: BLOCKS - found}
        assert shelf.store.stats()["posix"].lookup_hits == found


def test_a_cancelled_lookup_stops_asking(shelf):
    shelf.hold(prompt())
    shelf.faults.inject("stat", hang=True)
    task = shelf.start()
    while not shelf.faults.calls("stat"):
        time.sleep(0.001)
    task.cancel()
    shelf.faults.heal()
    assert task.counts() == {Outcome.CANCELLED: BLOCKS}
    assert shelf.hit(CHUNK) == CHUNK and shelf.faults.calls("stat") == 1 + SHARDS


def test_storage_that_fails_is_not_asked_for_tails(shelf):
    shelf.faults.inject("stat", error=errno.EIO)
    task = shelf.start()
    assert task.wait() and task.counts() == {Outcome.FAILED: BLOCKS}
    assert "Input/output error" in task.error() and shelf.faults.calls("stat") == 1


@pytest.mark.parametrize("options", [{"chunk_blocks": 0}, {"first": -1}])
def test_bad_positions_are_refused(shelf, options):
    with pytest.raises(ValueError, match="expected chunk_blocks of 1 or more and first of 0"):
        shelf.store.lookup_prefix(ChunkPartition(NAMESPACE), HASHES, **options)
