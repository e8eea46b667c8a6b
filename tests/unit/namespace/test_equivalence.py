"""Which stored namespace a launch joins, when its own differs only in what does not shape KV."""

import dataclasses
import json
import threading
from pathlib import Path

import pytest

from ucm_adapt.keys import Namespace
from ucm_adapt.namespace.equivalence import own_or_equivalent
from ucm_adapt.store import StoreConfig, mounts
from ucm_adapt.store.manifests import Manifest
from ucm_adapt.vllm.namespace.equivalence import normalize


@pytest.fixture
def config(store):
    return StoreConfig([store])


def space(length=4096, rope="default", **more):
    """Of a vLLM server with a draft, whose maximum length follows --max-model-len."""
    draft = {"max_position_embeddings": length, "rope_parameters": {"rope_type": rope}}
    fields = {"model_config": {"use_cache": True}, "draft": ["eagle", 3, draft], "ranks": ["a"]}
    return Namespace.of(fields | more, first_written_for="model")


def start(config, own):
    chosen = own_or_equivalent(config, own, normalize)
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


@pytest.fixture
def hasty(config):
    health = dataclasses.replace(config.store_health, health_check_timeout_s=1)
    return dataclasses.replace(config, store_health=health)


@pytest.fixture
def released():
    """What a stuck file operation waits for."""
    event = threading.Event()
    yield event
    event.set()


def test_a_launch_whose_namespace_is_stored_reads_no_manifest(config, monkeypatch):
    for own in (space(), space(ranks=["b"])):
        start(config, own)
    reads = []
    monkeypatch.setattr(Manifest, "read", reads.append)
    assert own_or_equivalent(config, space(), normalize) == space()
    assert reads == []


def test_a_twin_is_joined_though_other_manifests_are_late(hasty, released, monkeypatch, caplog):
    twin, read = start(hasty, space(4096)), Manifest.read
    for name in (bytes(16), b"\xff" * 16):
        mounts.write_manifest(hasty, name, space(ranks=["b"]).manifest)

    def read_slowly(directory):
        if directory.name != twin.id.hex():
            released.wait()
        return read(directory)

    monkeypatch.setattr(Manifest, "read", read_slowly)
    assert own_or_equivalent(hasty, space(8192), normalize) == twin
    assert "not all the manifests" in caplog.text
    assert "is not answering" not in caplog.text


def test_a_silent_mount_is_waited_for_once(hasty, released, monkeypatch, caplog):
    start(hasty, space(4096))
    with monkeypatch.context() as silent:
        silent.setattr(Path, "exists", lambda _: released.wait())
        assert own_or_equivalent(hasty, space(8192), normalize) == space(8192)
    assert caplog.text.count("is not answering") == 1


def test_a_launch_whose_manifest_is_beyond_the_limits_keeps_its_id(config, caplog):
    start(config, space())
    deep = space(model_config=json.loads("[" * 40 + "]" * 40))
    assert own_or_equivalent(config, deep, normalize) == deep
    assert "cannot be compared with stored ones: its manifest is nested" in caplog.text
