"""Which stored namespace a launch joins, when its own differs only in what does not shape KV."""

import dataclasses
import json
import threading
from pathlib import Path

import pytest

from ucm_adapt.keys import Namespace
from ucm_adapt.namespace.equivalence import own_or_equivalent
from ucm_adapt.namespace.selection import NamespaceSelector
from ucm_adapt.store import StoreConfig, mounts
from ucm_adapt.store.manifests import Manifest
from ucm_adapt.vllm.namespace.equivalence import normalize


@pytest.fixture
def config(store):
    return StoreConfig([store])


def namespace(length=4096, rope="default", **more):
    """Returns the namespace of a vLLM server whose draft model has that maximum `length`."""
    draft = {"max_position_embeddings": length, "rope_parameters": {"rope_type": rope}}
    fields = {"model_config": {"use_cache": True}, "draft": ["eagle", 3, draft], "ranks": ["a"]}
    return Namespace.of(fields | more, first_written_for="model")


def start(config, own):
    """Does what a server does at its start, and returns the namespace that it chose."""
    return NamespaceSelector(config, own, log_suffix=None).start(normalize)


def test_a_launch_keeps_its_id_in_an_empty_store(config):
    assert start(config, namespace()) == namespace()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (namespace(4096), namespace(8192)),
        (namespace(), namespace(model_config={"use_cache": False})),
        (namespace(kv_cache_dtype="fp8"), namespace(kv_cache_dtype="fp8_e4m3")),
    ],
)
def test_a_launch_joins_an_equivalent_namespace(config, first, second):
    start(config, first)
    assert start(config, second) == first != second


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (namespace(4096, "yarn"), namespace(8192, "yarn")),
        (namespace(4096), namespace(8192, ranks=["b"])),
        (namespace(4096), namespace(8192, private="token")),
        (namespace(model_config={"theta": 1}), namespace(model_config={"theta": True})),
        (namespace(kv_cache_dtype="fp8"), namespace(kv_cache_dtype="fp8_e5m2")),
    ],
)
def test_any_other_difference_keeps_launches_apart(config, first, second):
    start(config, first)
    assert start(config, second) == second


def test_equivalent_namespaces_that_are_both_stored_keep_their_own_blocks(config):
    namespaces = [namespace(2048), namespace(4096)]
    for stored in namespaces:
        mounts.write_manifest(config, stored.id, stored.manifest)
    assert [start(config, stored) for stored in namespaces] == namespaces
    assert start(config, namespace(8192)) == min(namespaces, key=lambda stored: stored.id)


def test_a_manifest_counts_only_in_its_own_namespace(config):
    mounts.write_manifest(config, namespace(ranks=["b"]).id, namespace(4096).manifest)
    assert start(config, namespace(8192)) == namespace(8192)


@pytest.mark.parametrize("fields", [{}, {"model_config": 1, "draft": [1]}, {"draft": [1, 2, []]}])
def test_a_strange_manifest_is_passed_over(config, fields):
    mounts.write_manifest(config, bytes(16), json.dumps({"fields": fields}))
    assert start(config, namespace()) == namespace()


@pytest.fixture
def impatient(config):
    health = dataclasses.replace(config.store_health, health_check_timeout_s=1)
    return dataclasses.replace(config, store_health=health)


@pytest.fixture
def released():
    """The event for which a stuck file operation waits until the test is over."""
    event = threading.Event()
    yield event
    event.set()


def test_a_launch_whose_namespace_is_stored_reads_no_manifest(config, monkeypatch):
    for own in (namespace(), namespace(ranks=["b"])):
        start(config, own)
    reads = []
    monkeypatch.setattr(Manifest, "read", reads.append)
    assert own_or_equivalent(config, namespace(), normalize) == namespace()
    assert reads == []


def test_a_namespace_is_joined_though_other_manifests_are_late(
    impatient, released, monkeypatch, caplog
):
    stored, read = start(impatient, namespace(4096)), Manifest.read
    for name in (bytes(16), b"\xff" * 16):
        mounts.write_manifest(impatient, name, namespace(ranks=["b"]).manifest)

    def read_slowly(directory):
        if directory.name != stored.id.hex():
            released.wait()
        return read(directory)

    monkeypatch.setattr(Manifest, "read", read_slowly)
    assert own_or_equivalent(impatient, namespace(8192), normalize) == stored
    assert "not all the manifests" in caplog.text
    assert "is not answering" not in caplog.text


def test_a_silent_mount_is_waited_for_once(impatient, released, monkeypatch, caplog):
    start(impatient, namespace(4096))
    with monkeypatch.context() as silent:
        silent.setattr(Path, "exists", lambda _: released.wait())
        assert own_or_equivalent(impatient, namespace(8192), normalize) == namespace(8192)
    assert caplog.text.count("is not answering") == 1


def test_a_launch_whose_manifest_is_beyond_the_limits_keeps_its_id(config, caplog):
    start(config, namespace())
    deep = namespace(model_config=json.loads("[" * 40 + "]" * 40))
    assert own_or_equivalent(config, deep, normalize) == deep
    assert "cannot be compared with stored ones: its manifest is nested" in caplog.text
