"""Tensor-parallel ranks store an indexer's keys with their KV, once for all that have equal KV."""

import pytest

from tests.block_files import block_files, shard_of
from tests.cpu_engines.flagships import llm_args_of
from tests.cpu_engines.models import Answer, make_model, prompt
from tests.cpu_engines.server import Server, connector
from tests.waiting import until

pytestmark = pytest.mark.full

PROMPT = prompt(3 * 128 + 5)


def heads(query, kv):
    return {"num_attention_heads": query, "num_key_value_heads": kv}


@pytest.mark.parametrize(
    ("kind", "sizes", "ranks", "shards"),
    [
        ("glm-5", {}, 2, {0}),
        ("minimax m3", heads(4, 2), 2, {0, 1}),
        ("minimax m3", heads(8, 4), 8, {0, 2, 4, 6}),
    ],
)
def test_ranks_with_equal_kv_share_a_shard(store, tmp_path, kind, sizes, ranks, shards):
    model, args = make_model(tmp_path / "model", kind, **sizes), llm_args_of(kind)
    flags = [part for name, value in args.items() for part in (f"--{name}", value)]
    flags += ["--tensor-parallel-size", ranks, "--no-enable-prefix-caching"]
    flags += ["--max-num-batched-tokens", 128, "--max-num-seqs", 4]
    flags += ["--kv-cache-memory-bytes", 16 << 20]
    config = connector({"storage_backends": str(store), "store_pipeline": "Posix"})
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with Server(model, config, *flags, directory=tmp_path, env=env) as server:
        *computed, hit = server.ask(PROMPT, 3)
        assert hit == 0
        until(lambda: len(block_files(store)) == 2 * len(shards))  # A whole chunk and a tail.
        server.ask(prompt(len(PROMPT), seed=1), 1)
        *loaded, hit = server.ask(PROMPT, 3)
        assert hit == 3 * 128 and Answer(*loaded).matches(Answer(*computed))
    assert set(map(shard_of, block_files(store))) == shards
