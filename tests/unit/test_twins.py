"""Which stored namespace a launch joins, when its own differs only in what does not shape KV."""

import json

import pytest

from ucm_adapt.engine.twins import own_or_twin
from ucm_adapt.keys import Namespace
from ucm_adapt.store import StoreConfig, mounts
from ucm_adapt.vllm.twins import essence


@pytest.fixture
def config(store):
    return StoreConfig([store])


def space(length=4096, rope="default", **more):
    """Of a vLLM server with a draft, whose maximum length follows --max-model-len."""
    draft = {"max_position_embeddings": length, "rope_parameters": {"rope_type": rope}}
    fields = {"model_config": {"use_cache": True}, "draft": ["eagle", 3, draft], "ranks": ["a"]}
    return Namespace.of(fields | more, first_written_for="model")


def start(config, own):
    chosen = own_or_twin(config, own, essence)
    mounts.write_manifest(config, chosen.id, chosen.manifest)
    return chosen


def test_a_launch_keeps_its_id_in_an_empty_store(config):
    assert start(config, space()) == space()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (space(4096), space(8192)),
        (space(), space(model_config={"use_cache": False})),
        (space(kv_cache_dtype="fp8"), space(kv_cache_dtype="fp8_e4m3")),
    ],
)
def test_a_launch_joins_its_twin(config, first, second):
    start(config, first)
    assert start(config, second) == first != second


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (space(4096, "yarn"), space(8192, "yarn")),
        (space(4096), space(8192, ranks=["b"])),
        (space(4096), space(8192, private="token")),
        (space(model_config={"theta": 1}), space(model_config={"theta": True})),
        (space(kv_cache_dtype="fp8"), space(kv_cache_dtype="fp8_e5m2")),
    ],
)
def test_any_other_difference_keeps_launches_apart(config, first, second):
    start(config, first)
    assert start(config, second) == second


def test_twins_that_are_both_stored_keep_their_own_blocks(config):
    twins = [space(2048), space(4096)]
    for twin in twins:
        mounts.write_manifest(config, twin.id, twin.manifest)
    assert [start(config, twin) for twin in twins] == twins
    assert start(config, space(8192)) == min(twins, key=lambda twin: twin.id)


def test_a_manifest_counts_only_in_its_own_namespace(config):
    mounts.write_manifest(config, space(ranks=["b"]).id, space(4096).manifest)
    assert start(config, space(8192)) == space(8192)


@pytest.mark.parametrize("fields", [{}, {"model_config": 1, "draft": [1]}, {"draft": [1, 2, []]}])
def test_a_strange_manifest_is_passed_over(config, fields):
    mounts.write_manifest(config, bytes(16), json.dumps({"fields": fields}))
    assert start(config, space()) == space()
