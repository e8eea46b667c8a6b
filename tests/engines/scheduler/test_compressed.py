"""Compressed KV, rings and replays, with the real scheduler and tensors of DeepSeek V4 and V4.1."""

import dataclasses
import os

import pytest

from tests.block_files import block_files, chunk_file, flip_a_byte, forge_zeroed_kv, group_of
from tests.engines.scheduler import test_random_schedules as schedules
from tests.engines.scheduler.test_provenance import Foreign
from tests.engines.support.compressed import COMPRESSED_KINDS, REPLAYING_KINDS
from tests.engines.support.harness import ucm
from tests.engines.support.oracle import WrongKV, prompt
from ucm_adapt.vllm.planner import groups

pytestmark = pytest.mark.usefixtures("patched")

WINDOW = 128
TOKENS = prompt(512 + 5)
each_kind = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(k, marks=() if k == "deepseek v4" else pytest.mark.full)
        for k in COMPRESSED_KINDS
    ],
)


@pytest.fixture
def start(start):
    return lambda **options: start(**{"blocks": 500, "chunk": 200, "chunk_tokens": 256} | options)


@pytest.fixture
def replayed(kind):
    """How many of a hit's tokens vLLM computes again."""
    return WINDOW if kind in REPLAYING_KINDS else 0


def files_by_group(store):
    files = block_files(store)
    return [
        [path for path in files if group_of(path) == g] for g in sorted({*map(group_of, files)})
    ]


@each_kind
@pytest.mark.parametrize(("async_scheduling", "ranks", "chunk"), [(False, 1, 288), (True, 2, 75)])
def test_a_prompt_hits_after_a_restart(start, store, replayed, async_scheduling, ranks, chunk):
    options = {"async_scheduling": async_scheduling, "ranks": ranks, "chunk": chunk}
    start(**options).answer(TOKENS)
    assert start(**options).answer(TOKENS, 3).cached_tokens == 512 - replayed
    assert {path.name.split(".")[2] for path in block_files(store)} == {"0"}  # One rank's shard.


@each_kind
def test_a_prompt_that_is_stored_whole_resumes_at_the_boundary_before(start, template, replayed):
    start().answer(TOKENS[:512])
    assert start().answer(TOKENS[:512]).cached_tokens == 512 - template.block_size - replayed


@each_kind
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_chats_next_turn_hits_the_answer(start, replayed, async_scheduling):
    first = start(async_scheduling=async_scheduling).answer(TOKENS[:480], 150)
    assert start().answer(first.tokens + prompt(30, seed=1)).cached_tokens >= 512 - replayed


@each_kind
def test_zeros_in_any_stored_group_are_seen(start, store):
    start().answer(TOKENS)
    for files in files_by_group(store):
        originals = {path: path.read_bytes() for path in files}
        for path in files:
            forge_zeroed_kv(path)
        with pytest.raises(WrongKV):
            start().answer(TOKENS)
        for path, data in originals.items():
            path.write_bytes(data)


@each_kind
@pytest.mark.parametrize("local_hit", [0, 256])
def test_a_load_that_fails_in_any_group_is_computed_from_the_local_hit(
    start, store, replayed, local_hit
):
    start().answer(TOKENS)
    for group in {*map(group_of, block_files(store))}:
        engine = start(prefix_caching=True)
        engine.answer(TOKENS[: local_hit + 1], params={"ucm_load": False, "ucm_save": False})
        flip_a_byte(chunk_file(store, TOKENS[:512], group))
        assert engine.answer(TOKENS, 3).cached_tokens == max(local_hit - replayed, 0)
        assert start().answer(TOKENS).cached_tokens == 512 - replayed


@pytest.mark.parametrize("kind", ["deepseek v4"])
def test_windows_are_saved_at_intervals_and_where_prompts_part(start, store, monkeypatch):
    monkeypatch.setattr(groups, "COMPRESSED_WINDOW_TOKENS", 1024)
    first, second, third = (prompt(1300) + prompt(300, seed) for seed in (1, 2, 3))
    start().answer(first)
    assert sorted(map(len, files_by_group(store))) == [2, 2, 2, 2, 6]
    assert start().answer(second).cached_tokens == 1024
    assert start().answer(third).cached_tokens == 1280


@pytest.mark.full
@pytest.mark.parametrize("seed", range(int(os.environ.get("SCHEDULES", 6))))
@pytest.mark.parametrize("kind", COMPRESSED_KINDS)
def test_no_schedule_gives_wrong_kv_or_leaks_a_block(
    start, store, template, kind, seed, monkeypatch
):
    def start_with_room(blocks=40, chunk=288, **options):
        """These models have many more blocks and bytes for a step than the others."""
        for size in {"cache_buffer_capacity_gb", "posix_capacity_gb"} & options.keys():
            options[size] *= 20
        return start(blocks=12 * blocks, chunk=chunk // 3, **options)

    monkeypatch.setattr(groups, "COMPRESSED_WINDOW_TOKENS", 512)
    shorter = dataclasses.replace(template, block_size=128)  # It sets the prompts' lengths.
    schedules.test_no_schedule_gives_wrong_kv_or_leaks_a_block(
        start_with_room, store, shorter, kind, seed
    )


if REPLAYING_KINDS:

    @pytest.mark.full
    @pytest.mark.parametrize("kind", REPLAYING_KINDS)
    def test_a_hit_that_would_be_replayed_whole_is_not_loaded(start):
        start().answer(TOKENS[: WINDOW + 5])
        engine = start()
        assert engine.answer(TOKENS).cached_tokens == 0
        assert not engine.ranks[0].transfers.load_counts
        assert start().answer(TOKENS).cached_tokens == 512 - WINDOW

    @pytest.mark.full
    @pytest.mark.parametrize("kind", REPLAYING_KINDS)
    def test_a_request_that_is_preempted_in_its_replay_replays_again(start):
        start().answer(TOKENS)
        engine = start(chunk=50)
        job = engine.add(TOKENS + prompt(256, seed=1))
        engine.run_until(lambda: job.computed_tokens == 100)
        assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        engine.drain()
        assert job.computed_tokens == 100 + WINDOW + 256 + 5
        assert start().answer(job.tokens).cached_tokens == 768 - WINDOW

    @pytest.mark.full
    @pytest.mark.parametrize("kind", REPLAYING_KINDS)
    def test_nothing_is_saved_after_another_connectors_kv_that_is_replayed(start, store, tmp_path):
        (theirs := tmp_path / "theirs").mkdir()
        other = ucm(theirs, store_pipeline="Posix", enable_metrics=False)
        start(kv_transfer=other).answer(TOKENS[: 384 + 1])
        other |= {"kv_connector": "Foreign", "kv_connector_module_path": Foreign.__module__}
        children = {"connectors": [ucm(store), other | {"kv_role": "kv_consumer"}]}
        both = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        engine = start(
            prefix_caching=True, kv_transfer=both | {"kv_connector_extra_config": children}
        )
        engine.answer(TOKENS[: 256 + 1], sampling={"skip_reading_prefix_cache": True})
        # The other connector brings one block, which is all that the last request replays.
        assert engine.answer(TOKENS[: 384 + 1]).cached_tokens == 384 - WINDOW
        assert engine.answer(TOKENS).cached_tokens == 384 - WINDOW
        assert len(block_files(store)) == 2
