"""With data-parallel attention, groups of ranks serve their own requests from the same shards."""

import pytest
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.server_args import ServerArgs

from tests.block_files import block_files, chunk_file, flip_a_byte, forge_zeroed_kv, shard_of
from tests.cpu_engines.models import make_model
from tests.scenarios.asking import BLOCK, ask, hit, three_blocks
from tests.sglang.launching import serve

pytestmark = pytest.mark.full

PROMPT = three_blocks(0)
TWO_GROUPS = ("--enable-dp-attention", "--dp-size", 2)
if "attn_dp_size" in namespace_of(ServerArgs):
    TWO_GROUPS = ("--attn-dp-size", 2)


@pytest.mark.parametrize(("kind", "ranks", "shards"), [("mla", 2, [0]), ("dense", 4, [0, 1])])
def test_one_group_hits_what_the_other_saved(tmp_path, store, kind, ranks, shards):
    model = make_model(tmp_path / "model", kind, num_key_value_heads=4)
    with serve(model, store, *TWO_GROUPS, ranks=ranks) as first:
        assert hit(first, model, PROMPT, routed_dp_rank=1) == 0
        first.await_saved(3 * len(shards))
    assert sorted(map(shard_of, block_files(store))) == sorted(3 * shards)

    with serve(model, store, *TWO_GROUPS, ranks=ranks) as server:
        for group in (0, 1):
            assert hit(server, model, PROMPT, routed_dp_rank=group) == 3 * BLOCK
        assert server.log.count("hit hbm: 0, hit external: 3") == 2
        for shard in shards:
            server.flush()
            forge_zeroed_kv(last := chunk_file(store, PROMPT[: 3 * BLOCK], shard=shard))
            assert ask(server, model, PROMPT, routed_dp_rank=0) == (False, 3 * BLOCK)
            server.flush()
            flip_a_byte(last)
            assert hit(server, model, PROMPT, routed_dp_rank=1) == 2 * BLOCK
