"""What a prefetch finds and loads, on a real store and with no engine."""

import random
import tempfile
import threading
import weakref

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.block_files import block_files, flip_a_byte
from tests.unit.sglang.storage.rank import PAGE_BYTES, Rank, page_hashes
from ucm_adapt.chain import TokenChain
from ucm_adapt.metrics import catalogue
from ucm_adapt.sglang.storage.backup import Reason
from ucm_adapt.sglang.storage.chunking import Prompt, Seed, split_into_parts
from ucm_adapt.sglang.storage.pages import KV
from ucm_adapt.sglang.storage.prefetch import Prefetch
from ucm_adapt.store import Fragment
from ucm_adapt.store.address import UNTAGGED

TOKENS = random.Random(0).choices(range(1, 1000), k=12_000)
OTHER = [0] * 300


@pytest.fixture
def rank(tmp_path):
    with Rank(tmp_path) as rank:
        yield rank


@given(
    page_size=st.sampled_from([1, 2, 3, 8, 16, 64]),
    chunk_tokens=st.sampled_from([1, 16, 50, 64, 256]),
    pipeline=st.sampled_from(["Posix", "Cache", "Cache|Posix"]),
    data=st.data(),
)
@hypothesis_settings(derandomize=True, deadline=None, max_examples=60)
def test_a_saved_prompt_hits_to_its_last_page_wherever_its_nodes_and_the_local_hit_end(
    page_size, chunk_tokens, pipeline, data
):
    pages = data.draw(st.sets(st.integers(1, 640 // page_size), min_size=1, max_size=4))
    ends = [each * page_size for each in sorted(pages)]
    end, local = ends[-1], data.draw(st.integers(0, max(pages) - 1)) * page_size
    with (
        tempfile.TemporaryDirectory() as root,
        Rank(root, page_size, chunk_tokens, store_pipeline=pipeline) as rank,
    ):
        nodes = rank.nodes(TOKENS, ends)
        for count in range(1, len(nodes) + 1):
            assert rank.back_up(nodes[:count], Reason.END if count == len(nodes) else Reason.STEP)
        assert rank.hit(TOKENS[:end] + OTHER, local) == end - local, "a chat's next turn"
        assert rank.hit(TOKENS[:end], local) == end - page_size - local, "the same prompt"


def test_a_prompt_that_diverges_inside_a_chunk_hits_up_to_the_last_end_before_that(rank):
    rank.save(TOKENS[:700])
    assert rank.hit(TOKENS[:695] + OTHER) == 688
    assert rank.hit(TOKENS[:680] + OTHER) == 512
    rank.save(TOKENS[:530])
    assert rank.hit(TOKENS[:680] + OTHER) == 530


def test_a_seed_hits_only_its_own_chunks(rank):
    seeds = [Seed(), Seed("a"), Seed(None, b"adapter")]
    for saved, seed in enumerate(seeds):
        assert rank.hit(TOKENS[:301], seed=seed) == 0
        rank.save(TOKENS[: 300 - saved], seed=seed)
    assert [rank.hit(TOKENS[:301], seed=seed) for seed in seeds] == [300, 299, 298]


def test_a_miss_asks_about_one_chunk_15_tails_and_15_stubs(rank):
    prefetch, keys = rank.prefetch(TOKENS)
    before = rank.faults.calls("stat")
    assert prefetch.count_stored(keys) == 0
    assert rank.faults.calls("stat") - before <= 1 + 15 + 15


def test_batches_of_a_lookup_are_answered_from_one_search(rank):
    rank.save(TOKENS[:300])
    prefetch, keys = rank.prefetch(TOKENS[:600])
    assert prefetch.count_stored(keys[:128], is_batch=True) == 128
    rank.faults.inject("stat", error=5)
    later = [prefetch.count_stored(keys[at : at + 128], is_batch=True) for at in (128, 256)]
    assert later == [128, 44]


def test_a_load_needs_no_lookup_before_it_and_may_be_cut_short_by_another_rank(rank):
    rank.save(TOKENS[:700])
    prefetch, keys = rank.prefetch(TOKENS[:701], local=100)
    assert rank.load(prefetch, keys[:450]) == 450
    assert rank.counts()[catalogue.LOAD_BLOCKS] == 450


def test_a_prefetch_for_other_tokens_than_the_requests_is_refused(rank):
    rank.save(TOKENS[:700])
    chunks, pages = rank.sources.chunks, rank.sources.single_pages(None)
    prefetch = Prefetch(chunks, pages, Prompt(TOKENS, Seed(), 1), 10, TOKENS[11:600])
    with pytest.raises(ValueError, match="does not start where"):
        prefetch.count_stored(["00"])


@pytest.mark.parametrize("was_looked_up", [False, True])
def test_a_load_whose_first_pages_were_trimmed_away_is_refused(rank, was_looked_up):
    rank.save(TOKENS[:700])
    prefetch, keys = rank.prefetch(TOKENS[:701], local=100)
    if was_looked_up:
        prefetch.count_stored(keys)
    indices = rank.allocate(KV, [bytes(PAGE_BYTES)] * 590)
    with (
        prefetch.loading(keys[10:], indices, lambda: False, None if was_looked_up else 110),
        pytest.raises(ValueError, match="from another page"),
    ):
        prefetch.load(KV, keys[10:138], indices[:128])


def test_a_damaged_chunk_ends_the_hit_and_is_counted_in_pages(rank, tmp_path):
    rank.save(TOKENS[:3000])
    name = TokenChain(TOKENS).at(1536).hex()
    flip_a_byte(next(path for path in block_files(tmp_path) if path.name.startswith(name)))
    assert rank.hit(TOKENS[:3001]) == 1280
    counts = rank.counts()
    assert (counts[catalogue.HIT_TOKENS], counts[catalogue.FAILED_LOADS]) == (1280, 1)
    assert counts[catalogue.RECOMPUTED_BLOCKS] == 3000 - 1280


@pytest.mark.parametrize("batch", [slice(128, 1152), slice(128, None)])
def test_no_read_lands_after_the_span_of_a_load_that_is_abandoned(rank, batch):
    """At its timeout SGLang stops asking, between batches or within one, and frees the pages."""
    rank.save(TOKENS)
    prefetch, keys = rank.prefetch(TOKENS)
    indices = rank.allocate(KV, [bytes(PAGE_BYTES)] * prefetch.count_stored(keys))
    timed_out = threading.Event()
    with prefetch.loading(keys, indices, timed_out.is_set):
        assert prefetch.load(KV, keys[:128], indices[:128]) == 128
        rank.faults.inject("open", hang=True)
        timed_out.set()
        # This starts reads that are far ahead, which hang.
        assert prefetch.load(KV, keys[batch], indices[batch]) < len(keys) - 128
    assert catalogue.FAILED_LOADS not in rank.counts(), "SGLang gave up, and no load failed"
    before = bytes(rank.host[KV])
    rank.faults.heal()
    rank.store.close()
    assert rank.host[KV] == before


def test_a_finished_load_does_not_keep_its_operation_alive(rank):
    """A plan lives as long as its operation, so a reference back would keep both for ever."""
    rank.save(TOKENS[:300])
    prefetch, keys = rank.prefetch(TOKENS[:301])
    indices = rank.allocate(KV, [bytes(PAGE_BYTES)] * len(keys))
    operation = threading.Event()
    with prefetch.loading(keys, indices, operation.is_set):
        assert prefetch.load(KV, keys[:128], indices[:128]) == 128
    reference = weakref.ref(operation)
    del operation
    assert reference() is None


@pytest.mark.parametrize("page_size", [1, 4, 64])
@pytest.mark.parametrize("state", [64, 256, 257, 271, 272, 300, 511, 1500])
def test_a_hybrids_hit_ends_at_its_last_state_however_far_its_kv_goes(tmp_path, page_size, state):
    state -= state % page_size
    with Rank(tmp_path, page_size) as rank:
        rank.save(TOKENS[:64], has_state=True)
        rank.save(TOKENS[:state], has_state=True)
        rank.save(TOKENS[:3072], has_state=True)
        assert rank.hit(TOKENS[:3000] + OTHER, has_state=True) == state
        assert rank.hit(TOKENS[:state] + OTHER, has_state=True) == state
        assert rank.hit(TOKENS[:3000] + OTHER, state, has_state=True) == 0


def test_a_search_for_states_asks_about_few_positions(rank):
    rank.save(TOKENS[:10_240])
    before = rank.faults.calls("stat")
    assert rank.hit(TOKENS[:10_241], has_state=True) == 0
    assert rank.faults.calls("stat") - before <= 40 * (1 + 15 + 16)


@pytest.mark.parametrize("has_state", [False, True])
def test_format_1_continues_where_the_chunks_end(tmp_path, has_state):
    with Rank(tmp_path, format_1=True) as rank:
        rank.save_in_format_1(TOKENS[:500], has_state)
        assert rank.hit(TOKENS[:600], has_state=has_state) == 500
        rank.save(TOKENS[:300], has_state=has_state)
        assert rank.hit(TOKENS[:600], 10, has_state=has_state) == 490
        rank.save(TOKENS[:550], has_state=has_state)
        assert rank.hit(TOKENS[:600], has_state=has_state) == 550


def test_a_private_namespace_reads_no_other(tmp_path):
    with Rank(tmp_path, format_1=True) as rank:
        rank.save_in_format_1(TOKENS[:300])
        rank.save(TOKENS[:300])
        rank.sources.move_to(bytes([2] * 16))
        assert rank.hit(TOKENS[:600]) == 0


def test_single_pages_of_both_formats_make_one_prefix(tmp_path):
    hashes = page_hashes(TOKENS[:48], 4)
    keys = [each.hex() for each in hashes]
    with Rank(tmp_path, page_size=4, format_1=True) as rank:
        for source, run in [(rank.sources.pages, slice(0, 2)), (rank.old, slice(2, 6))]:
            source.save(KV, keys[run], rank.allocate(KV, hashes[run]))
        rank.sources.pages.save(KV, keys[6:10], rank.allocate(KV, hashes[6:10]))
        pages = rank.sources.single_pages(UNTAGGED)
        assert pages.count_stored(keys) == 10
        indices = rank.allocate(KV, [bytes(PAGE_BYTES)] * 12)
        assert pages.load(KV, keys, indices) == 10
        assert rank.contents(KV, indices)[:10] == hashes[:10]


@given(st.lists(st.integers(1, 100_000), min_size=1, max_size=6), st.sampled_from([1, 4, 256]))
@hypothesis_settings(derandomize=True)
def test_a_pages_parts_hold_its_bytes_in_order_and_are_bounded(sizes, chunk_pages):
    fragments = [Fragment(i << 20, size, 1 << 30) for i, size in enumerate(sizes)]
    parts = split_into_parts(fragments, chunk_pages)

    def addresses(pieces):
        return [at for each in pieces for at in range(each.address, each.address + each.size, 64)]

    assert addresses(piece for part in parts for piece in part) == addresses(fragments)
    assert sum(piece.size for part in parts for piece in part) == sum(sizes)
    assert max(sum(piece.size for piece in part) for part in parts) * chunk_pages <= 4 << 20
