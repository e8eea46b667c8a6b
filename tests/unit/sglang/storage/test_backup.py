"""What a backup writes, on a real store and with no engine."""

import itertools
import os
import random

import pytest

from tests.block_files import block_files
from tests.unit.sglang.storage.rank import Rank
from tests.waiting import until
from ucm_adapt.chain import TokenChain, owner_tag
from ucm_adapt.metrics import catalogue
from ucm_adapt.sglang.storage.backup import Reason
from ucm_adapt.sglang.storage.chunking import Seed
from ucm_adapt.sglang.storage.pages import KV

TOKENS = random.Random(0).choices(range(1, 1000), k=12_000)
OTHER = [0] * 300
CHAIN = TokenChain(TOKENS)
END_OF = {CHAIN.at(end).hex(): end for end in range(1, len(TOKENS) + 1)}


@pytest.fixture
def rank(tmp_path):
    with Rank(tmp_path) as rank:
        yield rank


def files(root, group=0):
    """The files of a group, by the token at which each ends."""
    named = ((path, *path.name.split(".")[:2]) for path in block_files(root))
    return {END_OF[name]: path for path, name, each in named if int(each) == group}


def test_an_end_gets_a_tail_to_a_multiple_of_16_and_a_stub_to_the_very_token(rank, tmp_path):
    nodes = rank.nodes(TOKENS, [300, 303])
    rank.back_up(nodes[:1])
    rank.back_up(nodes)
    assert sorted(files(tmp_path)) == [256, 288, 300, 303]
    assert rank.counts()[catalogue.SAVE_BLOCKS] == 300 + 15, "the answer shares the prompt's tail"


def test_a_chunk_is_named_by_the_token_chain_and_tagged_with_the_salt(rank, tmp_path):
    rank.save(TOKENS[:256], seed=Seed("tenant", b"adapter"))
    name = TokenChain(TOKENS, "tenant", adapter=b"adapter").at(256).hex()
    assert [path.name for path in block_files(tmp_path)] == [
        f"{name}.0.0.{owner_tag('tenant').hex()}"
    ]


def test_prefill_steps_write_each_page_once_and_look_the_prompt_up_once(rank, tmp_path):
    nodes = rank.nodes(TOKENS, [*range(1000, 10_001, 1000), 10_003])
    for count in range(1, len(nodes)):
        rank.back_up(nodes[:count], Reason.STEP)
    files(tmp_path)[256].unlink()
    rank.back_up(nodes)
    assert sorted(files(tmp_path)) == [*range(512, 10_000, 256), 10_000, 10_003]
    assert rank.counts()[catalogue.SAVE_BLOCKS] == 10_003


@pytest.mark.parametrize("pipeline", ["Posix", "Cache|Posix"])
def test_only_the_chunks_that_other_servers_would_miss_are_saved_again(tmp_path, pipeline):
    with Rank(tmp_path, store_pipeline=pipeline) as rank:
        nodes = rank.nodes(TOKENS, [100, 1024, 1280])
        rank.back_up(nodes[:2])
        before = {end: path.read_bytes() for end, path in files(tmp_path).items()}
        files(tmp_path)[256].unlink()
        rank.counts()
        rank.back_up(nodes)
        assert {end: files(tmp_path)[end].read_bytes() for end in before} == before
        assert rank.counts()[catalogue.SAVE_BLOCKS] == 2 * 256


def test_a_backup_leaves_its_prompts_start_the_newest(tmp_path):
    with Rank(tmp_path) as first:
        first.save(TOKENS[:512])
    for path in block_files(tmp_path):
        os.utime(path, (1, 1))
    with Rank(tmp_path) as second:
        second.back_up(second.nodes(TOKENS, [512, 1024]))

        def newest_first():
            paths = files(tmp_path)
            return sorted(paths, key=lambda end: -paths[end].stat().st_mtime_ns)

        until(lambda: newest_first() == [256, 512, 768, 1024])  # no task waits for a touch


def test_a_backlog_leaves_whole_heads_of_chains(rank, tmp_path):
    nodes = rank.nodes(TOKENS, [4096, 8192])
    rank.has_backlog = lambda: True
    assert not rank.back_up(nodes[:1], Reason.STEP)
    assert rank.counts()[catalogue.DROPPED_BLOCKS] == 4096
    checks = itertools.count()
    rank.has_backlog = lambda: next(checks) > 2
    assert not rank.back_up(nodes, has_state=True)
    assert sorted(files(tmp_path)) == list(range(256, 2049, 256))
    assert files(tmp_path, group=1) == {}, "a state is useless without its KV"
    assert rank.counts()[catalogue.DROPPED_BLOCKS] == 8192 - 2048


def test_a_save_that_fails_counts_all_its_pages_as_dropped(rank):
    rank.faults.inject("write", error=28)
    assert not rank.save(TOKENS)
    assert rank.counts()[catalogue.DROPPED_BLOCKS] == len(TOKENS)


def test_a_node_whose_kv_has_not_reached_the_host_pool_is_not_read(rank, tmp_path):
    first, second = rank.nodes(TOKENS, [300, 768])
    rank.back_up([first._replace(is_filled=False), second])
    assert sorted(files(tmp_path)) == [768]


def test_a_local_hit_gets_a_tail_unless_the_prompt_would_hit_anyway(rank, tmp_path):
    rank.save(TOKENS[:700])
    for length, ends in [(700, []), (512, []), (600, [592, 599])]:
        before = set(files(tmp_path))
        rest = TOKENS[length - 1 : length]
        rank.back_up(rank.nodes(TOKENS, [length - 1]), Reason.LOCAL_HIT, rest=rest)
        assert sorted(set(files(tmp_path)) - before) == ends
    assert rank.hit(TOKENS[:600]) == 599


def test_an_earlier_state_is_saved_again_with_the_tails_that_lead_to_it(rank, tmp_path):
    rank.save(TOKENS[:300], has_state=True)
    rank.save(TOKENS[:600], has_state=True)
    for path in (files(tmp_path, group=1)[300], files(tmp_path)[288]):
        path.unlink()
    assert rank.hit(TOKENS[:300] + OTHER, has_state=True) == 0
    for saved in (32 + 1, 0):
        rank.counts()
        rank.save(TOKENS[:300], reason=Reason.EARLIER_STATE, has_state=True)
        assert rank.hit(TOKENS[:300] + OTHER, has_state=True) == 300
        assert rank.counts().get(catalogue.SAVE_BLOCKS, 0) == saved


def test_a_rank_that_is_not_its_shards_writer_saves_only_its_state(rank, tmp_path):
    pools = rank.sources.chunks.pools
    pools[KV] = pools[KV]._replace(is_writer=False)
    assert rank.save(TOKENS[:300], has_state=True)
    assert (files(tmp_path), list(files(tmp_path, group=1))) == ({}, [300])
