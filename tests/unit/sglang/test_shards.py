"""Ranks share a shard exactly if they hold the same bytes, and one of them saves it."""

import itertools
from collections import defaultdict

import pytest

from ucm_adapt.sglang.shards import Place

STAGES, CONTEXT_RANKS, TENSOR_RANKS = 3, 2, 8
PLACES = [
    Place(tensor_rank, TENSOR_RANKS, context_rank, CONTEXT_RANKS, stage)
    for stage, context_rank, tensor_rank in itertools.product(
        range(STAGES), range(CONTEXT_RANKS), range(TENSOR_RANKS)
    )
]


@pytest.mark.parametrize(
    ("shard_of", "contents_of"),
    [
        (Place.shard_of_states, lambda place: place),
        (lambda place: place.shard_of_heads(1), lambda place: place.tensor_rank),
        (lambda place: place.shard_of_heads(4), lambda place: place.tensor_rank // 4),
        (Place.shard_of_latents, lambda _: None),
        (lambda place: place.shard_of_latents(4), lambda place: place.tensor_rank % 4),
    ],
    ids=["states", "heads", "shared heads", "latents", "divided latents"],
)
def test_each_shard_has_one_content_and_one_writer(shard_of, contents_of):
    holders = defaultdict(list)
    for place in PLACES:
        holders[place.stage, contents_of(place)].append(shard_of(place))
    assert len({shard_of(place).number for place in PLACES}) == len(holders)
    for shards in holders.values():
        assert len({shard.number for shard in shards}) == 1
        assert [shard.is_writer for shard in shards] == [True] + [False] * (len(shards) - 1)


def test_ranks_are_counted_as_sglang_counts_them():
    assert [place.rank for place in PLACES] == list(range(len(PLACES)))
