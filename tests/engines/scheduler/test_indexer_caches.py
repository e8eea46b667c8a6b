"""An indexer's keys are stored with the KV of their block, and only for GPUs that can read them."""

from unittest import mock

import pytest
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from tests.block_files import block_files, flip_a_byte, forge_zeroed_kv, shard_of
from tests.engines.support.oracle import WrongKV, prompt
from ucm_adapt.errors import UnsupportedError

BLOCK = 64
PROMPT = prompt(3 * BLOCK + 5)


@pytest.fixture
def kind():
    return "glm-5"


def test_the_oracle_notices_zeros_in_an_indexers_cache_alone(start, store):
    cold = start()
    cold.answer(PROMPT)
    (shard,) = cold.ranks[0].transfers._shards.by_group.values()
    for path in block_files(store):
        forge_zeroed_kv(path, [shard.layers.index("model.layers.2.self_attn.indexer.k_cache")])
    with pytest.raises(WrongKV, match=r"layers\.2\.self_attn\.indexer"):
        start().answer(PROMPT)


def test_eight_ranks_store_each_block_once(start, store):
    start(ranks=8).answer(PROMPT)
    assert [shard_of(path) for path in block_files(store)] == [0, 0, 0]
    assert start(ranks=8).answer(PROMPT).cached_tokens == 3 * BLOCK


def test_a_damaged_block_ends_the_hit_for_the_kv_and_the_keys_alike(start, store):
    start(ranks=2).answer(PROMPT[: BLOCK + 1])
    first_block = set(block_files(store))
    start(ranks=2).answer(PROMPT)
    for path in set(block_files(store)) - first_block:
        flip_a_byte(path)
    assert start(ranks=2).answer(PROMPT).cached_tokens == BLOCK
    assert start(ranks=2).answer(PROMPT).cached_tokens == 3 * BLOCK


def test_gpus_that_encode_the_keys_scales_differently_share_nothing(start):
    def hit_on(*capability):
        probe = mock.patch.object(type(current_platform), "get_device_capability")
        with probe as get_device_capability:
            get_device_capability.return_value = DeviceCapability(*capability)
            engine = start()
        return engine.answer(PROMPT).cached_tokens

    hopper, blackwell, blackwell_ultra = (9, 0), (10, 0), (10, 3)
    assert hit_on(*hopper) == hit_on(*blackwell) == 0
    assert hit_on(*hopper) == hit_on(*blackwell_ultra) == 3 * BLOCK


@pytest.mark.full
@pytest.mark.parametrize("kind", ["minimax m3"])
def test_our_own_sparse_attention_is_refused_beside_an_indexer(patched, start):
    with pytest.raises(UnsupportedError, match="indexer already chooses the tokens"):
        start(ucm_sparse_config={"ESA": {}})
