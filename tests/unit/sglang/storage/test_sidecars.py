"""Pools that follow the KV, such as an indexer's or a draft's, on a real store with no engine."""

import random

import pytest

from tests.block_files import block_files, flip_a_byte, group_of
from tests.unit.sglang.storage.rank import Rank
from ucm_adapt.chain import TokenChain
from ucm_adapt.metrics import catalogue
from ucm_adapt.sglang.storage.backup import Reason

TOKENS = random.Random(0).choices(range(1, 1000), k=4000)
OTHER = [0] * 300


@pytest.fixture
def rank(tmp_path):
    with Rank(tmp_path, has_indexer=True) as rank:
        yield rank


def indexers_chunk(root, end):
    (path,) = root.glob(f"*/*/*/{TokenChain(TOKENS).at(end).hex()}.3.*")
    return path


def test_a_sidecar_has_the_objects_of_the_kv(rank, tmp_path):
    nodes = rank.nodes(TOKENS, [1000, 2000, 2100])
    for count, reason in enumerate([Reason.STEP, Reason.STEP, Reason.END], 1):
        rank.back_up(nodes[:count], reason)
    kv, keys = ({p.name[:64] for p in block_files(tmp_path) if group_of(p) == g} for g in (0, 3))
    assert kv == keys
    assert rank.counts()[catalogue.SAVE_BLOCKS] == 2 * 2100
    assert rank.hit(TOKENS[:2100] + OTHER, local=70) == 2030


def test_a_hit_ends_where_the_sidecar_does_until_a_later_save_repairs_it(rank, tmp_path):
    nodes = rank.nodes(TOKENS, [1024, 1100])
    rank.back_up(nodes[:1])
    indexers_chunk(tmp_path, 768).unlink()
    assert rank.hit(TOKENS[:1100]) == 512
    rank.back_up(nodes)
    assert rank.hit(TOKENS[:1100]) == 1099


def test_a_damaged_chunk_of_a_sidecar_ends_the_load(rank, tmp_path):
    rank.save(TOKENS[:3000])
    flip_a_byte(indexers_chunk(tmp_path, 1536))
    assert rank.hit(TOKENS[:3001]) == 1280
    assert rank.counts()[catalogue.RECOMPUTED_BLOCKS] == 3000 - 1280


@pytest.mark.parametrize("page_size", [1, 16])
def test_with_a_lookahead_a_chunk_is_not_shared_with_another_next_token(tmp_path, page_size):
    with Rank(tmp_path, page_size, lookahead=1) as rank:
        rank.save(TOKENS[:600])
        assert rank.hit(TOKENS[:513] + OTHER) == 512
        assert rank.hit(TOKENS[:512] + OTHER) == 256
