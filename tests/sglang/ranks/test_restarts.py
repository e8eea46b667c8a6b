"""A parallel server restarts and hits, needs every shard, and survives the loss of any one."""

import re

import pytest

from tests.block_files import block_files, chunk_file, flip_a_byte, forge_zeroed_kv, shard_of
from tests.cpu_engines.models import make_model
from tests.scenarios.asking import BLOCK, ask, hit, three_blocks
from tests.sglang.ranks.launches import cases

PROMPT = three_blocks(0)


def logged_hits(server):
    line = r"request_id: \w+, total_blocks_num: (\d+), hit hbm: (\d+), hit external: (\d+)"
    return [tuple(map(int, counts)) for counts in re.findall(line, server.log)]


@pytest.mark.parametrize("launch", cases(quick=("stages", "prefill context", "decode context")))
def test_a_restart_hits_and_each_shard_counts(launch, store, tmp_path):
    # On a CPU, SGLang gives empty heads to the ranks beyond the model's number of them.
    model = make_model(tmp_path / "model", launch.kind, num_key_value_heads=4)
    with launch.serve(model, store) as first:
        assert hit(first, model, PROMPT) == 0
        first.await_saved(3 * len(launch.shards))
        first.flush()
        assert first.transferred("save")[0] == 3 * len(launch.shards), "one rank saves each shard"
    assert set(map(shard_of, block_files(store))) == launch.shards

    with launch.serve(model, store, prefetch_threshold=BLOCK) as server:
        assert hit(server, model, PROMPT) == 3 * BLOCK
        assert hit(server, model, PROMPT) == 0
        assert logged_hits(server) == [(3, 0, 3), (3, 3, 0)]
        for shard in sorted(launch.shards):
            last = chunk_file(store, PROMPT[: 3 * BLOCK], shard=shard)
            sound = last.read_bytes()
            # One rank's lookup falls short, and then its load. Each time the block is saved again.
            for damage in (type(last).unlink, flip_a_byte):
                server.flush()
                damage(last)
                assert hit(server, model, PROMPT) == 2 * BLOCK
                server.flush()
                assert hit(server, model, PROMPT) == 3 * BLOCK
            server.flush()
            forge_zeroed_kv(last)
            assert ask(server, model, PROMPT) == (False, 3 * BLOCK)
            server.flush()
            last.write_bytes(sound)
