"""Other ways to launch a real server. The core set leaves these tests out."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.block_files import block_files, files_of, flip_a_byte, shard_of
from tests.cpu_engines.models import make_model
from tests.cpu_engines.server import Hits, Server, StartError, connector
from tests.engines.support.client import correct_hits
from tests.engines.support.oracle import prompt
from tests.scenarios.hybrid import Hybrid
from tests.scenarios.ranks import TwoRanks

pytestmark = pytest.mark.full

BLOCK = 32
PROMPT = prompt(6 * BLOCK + 7)


def serve(model, store, *flags, config=None, **env):
    config = config or connector({"storage_backends": str(store)})
    # Forking is quicker. test_restart.py covers spawning.
    env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    return Server(model, config, "--block-size", BLOCK, *flags, directory=store.parent, env=env)


class TestTwoRanks(TwoRanks):
    pass


class TestHybrid(Hybrid):
    pass


def test_a_killed_servers_blocks_hit_on_one_with_the_model_elsewhere(model, store, tmp_path):
    shared_memory = set(Path("/dev/shm").iterdir())
    settings = {"storage_backends": str(store), "chunk_tokens": 2 * BLOCK}
    with serve(model, store, config=connector(settings)) as first:
        correct_hits(first, model, PROMPT)
        first.await_saved(6)
        first.kill()
    left = set(Path("/dev/shm").iterdir()) - shared_memory
    assert not [path for path in left if not path.name.startswith("sem.mp-")]  # vLLM's own lock

    copy = shutil.copytree(model, tmp_path / "another path")
    unpatched = connector(settings, "ucm_adapt.vllm")
    flags = ("--max-num-batched-tokens", 48, "--max-num-seqs", 4, "--no-async-scheduling")
    with serve(copy, store, *flags, config=unpatched, ENABLE_UCM_PATCH="0") as second:
        assert correct_hits(second, model, PROMPT[: 2 * BLOCK + 1]) == Hits(2, 0, 2)
        assert correct_hits(second, model, PROMPT + prompt(100, seed=1)) == Hits(9, 2, 4)
        assert "applied connector" not in second.log


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_data_parallel_ranks_hit_each_others_blocks(store, tmp_path, kind):
    model = make_model(tmp_path / "model", kind)
    flags = ("--data-parallel-size", 2, "--api-server-count", 1)
    with serve(model, store, *flags) as server:
        for rank, external in enumerate((0, 6)):
            header = {"X-data-parallel-rank": str(rank)}
            assert correct_hits(server, model, PROMPT, headers=header) == Hits(6, 0, external)
            server.await_saved(6)
        assert server.metric("ucm:ucm_hit_blocks_total", engine="1") == 6
        assert server.metric("ucm:posix_stored_blocks_total", engine="0") == 6


def test_a_multi_connector_child_survives_preemption_and_damage(model, store, tmp_path):
    other = connector({"storage_backends": str(tmp_path)}) | {"kv_role": "kv_consumer"}
    config = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "connectors": [
                other,
                connector(
                    {
                        "storage_backends": str(store),
                        "store_pipeline": "Posix",
                        "chunk_tokens": BLOCK,
                    }
                ),
            ]
        },
    }
    flags = ("--no-enable-prefix-caching", "--max-model-len", 256, "--num-gpu-blocks-override", 10)
    prompts = [prompt(3 * BLOCK - 6, seed) for seed in range(3)]
    with serve(model, store, *flags, config=config) as server:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda tokens: correct_hits(server, model, tokens, 14), prompts))
        assert server.transferred("load")[0] > 0, "a preempted request resumes from the store"

        flip_a_byte(files_of(store, prompts[0], BLOCK)[1])
        assert correct_hits(server, model, prompts[0]).external == 2
        assert "1 damaged" in server.log
        assert server.metric("ucm:posix_damaged_blocks_total") == 1


def test_a_bad_setting_stops_the_start_before_the_model_loads(model, store):
    (store.parent / "ucm.yaml").write_text(f"storage_backends: {store}\nio_direct: maybe\n")
    config = connector({"UCM_CONFIG_FILE": "ucm.yaml"})
    with pytest.raises(StartError) as refused, serve(model, store, config=config):
        pass
    assert 'ucm.yaml:2: io_direct must be true or false, not "maybe"' in str(refused.value)
    assert "Loading weights" not in str(refused.value)


@pytest.mark.parametrize("use_layerwise", [False, True])
def test_pipeline_stages_of_a_hybrid_hit_and_recover(model_of, store, use_layerwise):
    model = model_of("gated delta")
    settings = {"storage_backends": str(store), "store_pipeline": "Posix"}
    config = connector(settings | {"use_layerwise": use_layerwise})
    flags = ("--pipeline-parallel-size", 2, "--enable-prefix-caching", "--max-model-len", 256)
    # The first stage has no attention layer, and so no part in that group.
    env = {"VLLM_PP_LAYER_PARTITION": "2,4", "VLLM_SERVER_DEV_MODE": "1"}
    with serve(model, store, *flags, config=config, **env) as server:
        correct_hits(server, model, PROMPT, 1)
        server.await_saved(6 + 2 * 2)
        server.post("/reset_prefix_cache", {}).close()
        assert correct_hits(server, model, PROMPT) == Hits(6, 0, 6)
        assert server.transferred("load")[0] == 6 + 2 * 2 * (1 + use_layerwise)
        assert ("load by layer" in server.log) is use_layerwise

        flip_a_byte(next(path for path in block_files(store) if shard_of(path) == 0))
        server.post("/reset_prefix_cache", {}).close()
        assert correct_hits(server, model, PROMPT).external == 6
        assert " damaged" in server.log


def test_a_start_that_fails_in_the_scheduler_leaves_no_worker_or_shared_memory(model, store):
    shared_memory = set(Path("/dev/shm").iterdir())
    flags = ("--distributed-executor-backend", "mp", "--scheduler-cls", "absent.Scheduler")
    with pytest.raises(StartError) as failed, serve(model, store, *flags):
        pass
    assert "No module named 'absent'" in str(failed.value)
    assert "for the Cache stage" in str(failed.value), "the worker had started"
    assert failed.value.survivors == []
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
