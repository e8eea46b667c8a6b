"""Where a sliding window lets a hit end, on a real store and with no engine."""

import random
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.block_files import block_files, group_of
from tests.unit.sglang.storage.rank import Rank
from ucm_adapt.metrics import catalogue
from ucm_adapt.sglang.storage.backup import Reason

TOKENS = random.Random(0).choices(range(1, 1000), k=33_000)
OTHER = [0] * 300


@pytest.fixture
def rank(tmp_path):
    with Rank(tmp_path, window=128) as rank:
        yield rank


def window_files(root):
    return [path for path in block_files(root) if group_of(path) == 2]


@given(
    page_size=st.sampled_from([1, 2, 16, 64]),
    chunk_tokens=st.sampled_from([16, 50, 256]),
    window=st.sampled_from([1, 20, 128, 300]),
    lookahead=st.sampled_from([0, 1]),
    data=st.data(),
)
@settings(derandomize=True, deadline=None, max_examples=100)
def test_a_hit_ends_wherever_a_window_was_held_and_never_where_its_load_would_fail(
    page_size, chunk_tokens, window, lookahead, data
):
    """`Rank.hit` fails if a load of the window falls short, or gives other bytes."""
    pages = st.integers(1, 768 // page_size).map(lambda count: count * page_size)
    ends = sorted(data.draw(st.sets(pages, min_size=1, max_size=5)))
    held_from, end = data.draw(st.sampled_from([0, *ends[:-1]])), ends[-1]
    local = data.draw(st.integers(0, end // page_size - 1)) * page_size
    whole_window = -(-window // page_size) * page_size
    with (
        tempfile.TemporaryDirectory() as root,
        Rank(root, page_size, chunk_tokens, window=window, lookahead=lookahead) as rank,
    ):
        nodes = rank.nodes(TOKENS, ends, held_from)
        for count in range(1, len(nodes) + 1):
            has_window = nodes[count - 1].window_indices is not None
            rank.back_up(nodes[:count], Reason.END if has_window else Reason.STEP)
        next_turn = rank.hit(TOKENS[: end + lookahead] + OTHER, local)
        same_prompt = rank.hit(TOKENS[: end + lookahead], local)
        rank.hit(TOKENS[: data.draw(st.integers(local, end)) + lookahead] + OTHER, local)
    if held_from <= max(0, end - whole_window):
        assert next_turn == end - local
    if held_from <= max(0, end - whole_window - page_size):
        assert same_prompt == end - page_size - local


def test_a_prompt_that_diverges_hits_to_its_last_whole_chunk(rank):
    rank.save(TOKENS[:1000])
    assert rank.hit(TOKENS[:900] + OTHER) == 768


def test_a_remnant_is_not_taken_for_its_chunk(rank):
    nodes = rank.nodes(TOKENS, [100, 400, 530], window_from=400)
    rank.back_up(rank.nodes(TOKENS, [100]))
    rank.back_up(nodes)
    assert rank.hit(TOKENS[:530] + OTHER) == 530
    assert rank.hit(TOKENS[:512] + OTHER) == 100, "the window at 512 starts before the remnant"


def test_a_load_finds_the_window_of_an_end_that_another_rank_chose(rank):
    rank.save(TOKENS[:1000])
    prefetch, keys = rank.prefetch(TOKENS[:1001])
    assert rank.load(prefetch, keys[:300]) == 300


def test_a_lost_part_of_the_last_window_is_saved_again(rank, tmp_path):
    nodes = rank.nodes(TOKENS, [256, 300])
    rank.back_up(nodes[:1])
    (lost,) = window_files(tmp_path)
    lost.unlink()
    rank.back_up(nodes)
    assert rank.hit(TOKENS[:301]) == 300


def test_a_backup_that_only_holds_its_node_saves_nothing(rank, tmp_path):
    assert rank.back_up(rank.nodes(TOKENS, [300]), Reason.HOLD)
    assert block_files(tmp_path) == []


def test_a_long_prompt_makes_few_files_and_loads_only_its_window(tmp_path):
    with Rank(tmp_path, page_size=4, window=128) as rank:
        nodes = rank.nodes(TOKENS, [*range(5000, 32_768, 5000), 32_768])
        for count in range(1, len(nodes) + 1):
            rank.back_up(nodes[:count])
        assert len(window_files(tmp_path)) <= 32_768 // 256 + 2 * len(nodes), "chunks and tails"
        rank.counts()
        assert rank.hit(TOKENS[:32_768] + OTHER) == 32_768
        assert rank.counts()[catalogue.LOAD_BLOCKS] == (32_768 + 128) // 4
