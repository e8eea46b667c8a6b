"""Models with sparse attention, whose indexer keeps its keys in a pool beside the KV."""

import inspect
import json

import pytest
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKOnlyPoolHost

from tests.block_files import chunk_file, flip_a_byte
from tests.cpu_engines.flagships import minimax_m3
from tests.cpu_engines.models import make_model
from tests.sglang.pools.restarts import PROMPT, ask, assert_same, check_restart, start
from ucm_adapt.compat.matrix import flag

__test__ = flag("sglang", "awaits_sidecar_loads")

KV, INDEXER = 0, 2
PAGE, HIT = 64, 576
M3_ENTRIES = {
    "model_type": "mixtral",
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "rotary_dim": 16,
}
full = pytest.mark.full


@pytest.mark.parametrize(
    ("kind", "patched"),
    [
        ("deepseek v3.2", True),
        pytest.param("glm-5", True, marks=full),
        pytest.param("deepseek v3.2", False, marks=full),
    ],
)
def test_a_restart_hits(model_of, store, kind, patched):
    def launch():
        return start(model_of(kind), store, page=PAGE, patched=patched)

    check_restart(launch, store, HIT, [KV, INDEXER])


@full
def test_a_restart_of_minimax_m3_hits(store, tmp_path):
    model = make_model(tmp_path / "model", "minimax m3")
    config = json.loads((model / "config.json").read_text())
    # SGLang's class for the text model reads a flat configuration, and has no class for that.
    config |= config.pop("text_config") | M3_ENTRIES
    config["sparse_attention_config"]["sparse_disable_index_value"] = minimax_m3.IS_SPARSE
    (model / "config.json").write_text(json.dumps(config))

    def launch():
        return start(model, store, page=1)

    check_restart(launch, store, 599, [KV, INDEXER])


# Older releases fail to build this model's host pools, with any storage backend.
if "can_use_write_back_jit" not in inspect.getsource(MHATokenToKOnlyPoolHost):
    del test_a_restart_of_minimax_m3_hits


@full
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_damaged_or_lost_chunk_of_the_indexer_ends_the_hit_and_is_saved_again(
    model_of, store, ranks
):
    with start(model_of("deepseek v3.2"), store, page=PAGE, ranks=ranks) as server:
        uncached = ask(server)
        assert not chunk_file(store, PROMPT[:512], INDEXER, shard=1).exists()
        for spoil in (flip_a_byte, lambda path: path.unlink()):
            spoil(chunk_file(store, PROMPT[:512], INDEXER))
            assert_same(ask(server), uncached, 256)
            assert_same(ask(server), uncached, HIT)
