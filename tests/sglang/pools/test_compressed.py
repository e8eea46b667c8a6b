"""DeepSeek V4's compressed pools, in SGLang's real server with a byte oracle as the model."""

import importlib.util

import pytest
from sglang_on_cpu.byte_oracle import SWITCH

from tests.block_files import chunk_file, flip_a_byte
from tests.cpu_engines.sglang_server import models_but
from tests.sglang.pools.restarts import PROMPT, ask, assert_same, check_restart, start
from ucm_adapt.compat.matrix import flag

__test__ = flag("sglang", "splits_keep_window_locks")

# The KV's pool has only markers. The others are the window, the KV of the ratio 4, its indexer, the
# states of those two compressors, and the KV of the ratio 128.
MARKERS, GROUPS = 0, range(2, 8)
full = pytest.mark.full


def start_oracle(model, store, *flags, **options):
    env = {SWITCH: "1", "SGLANG_DISABLED_MODEL_ARCHS": models_but("None")}
    flags += ("--max-total-tokens", 8192, "--swa-full-tokens-ratio", 0.5, "--hicache-ratio", 2)
    return start(model, store, *flags, "--skip-tokenizer-init", page=256, env=env, **options)


@pytest.mark.parametrize("patched", [True, pytest.param(False, marks=full)])
def test_a_restart_hits(model_of, store, patched):
    def launch():
        return start_oracle(model_of("deepseek v4"), store, patched=patched)

    check_restart(launch, store, 512, GROUPS, markers=[MARKERS])


if importlib.util.find_spec("sglang.srt.configs.deepseek_v41"):

    @full
    def test_a_restart_of_v41_hits(model_of, store):
        """It has a window, and KV of the ratios 1 and 2 with an indexer each."""

        def launch():
            return start_oracle(model_of("deepseek v4.1"), store)

        check_restart(launch, store, 512, range(2, 7), markers=[MARKERS])


@full
def test_ranks_share_one_shard_and_recover_from_a_damaged_chunk_of_any_pool(model_of, store):
    with start_oracle(model_of("deepseek v4"), store, ranks=2) as server:
        uncached = ask(server)
        for group in GROUPS:
            assert not chunk_file(store, PROMPT[:512], group, shard=1).exists()
            flip_a_byte(chunk_file(store, PROMPT[:512], group))
            assert_same(ask(server), uncached, 0)
        assert_same(ask(server), uncached, 512)
