"""A server's way into its shared namespace, and into private ones."""

import hashlib
import json

import pytest

from ucm_adapt.keys import Namespace
from ucm_adapt.log import logger
from ucm_adapt.namespace.selection import NamespaceSelector
from ucm_adapt.store import StoreConfig, mounts

FIELDS = {"engine": "any", "ranks": [{"weights": "a"}]}


@pytest.fixture
def selector(store, caplog):
    caplog.set_level("INFO", logger.name)
    return NamespaceSelector(StoreConfig([store]), " in a test")


def start(selector, chunk_tokens=256):
    selection = selector.choose(FIELDS, dict, chunk_tokens, first_written_for="model")
    selector.publish(selection)
    selector.announce(selection)
    return selection


def test_the_id_is_that_of_the_specification(selector):
    fields = b"ucm-adapt keys 2", b'{"chunk_tokens":256,"engine":"any","ranks":[{"weights":"a"}]}'
    hashed = b"".join(len(field).to_bytes(8, "little") + field for field in fields)
    assert start(selector).id == hashlib.sha256(hashed).digest()[:16]


def test_a_start_writes_only_the_manifest_and_logs_the_id(selector, store, caplog):
    name = start(selector).id.hex()
    manifest = store / "ucm-adapt-v2" / name / "manifest.json"
    assert sorted(store.rglob("*")) == [manifest.parents[1], manifest.parent, manifest]
    fields = FIELDS | {"chunk_tokens": 256}
    assert json.loads(manifest.read_text()) == {"first_written_for": "model", "fields": fields}
    assert caplog.messages == [f"namespace {name} in a test"]


def test_a_start_names_the_format_1_namespace_that_it_reads(selector, store, caplog):
    old = Namespace.of(FIELDS)
    mounts.write_manifest(StoreConfig([store]), old.id, old.manifest)
    assert start(selector).format_1 == old.id
    assert caplog.messages[-1] == f"also reading the format-1 blocks of {old.id.hex()}"


def test_each_chunk_size_has_a_namespace_of_its_own(selector):
    assert start(selector, 256).id != start(selector, 128).id


def test_every_private_namespace_is_new_and_leaves_no_manifest(selector, store, caplog):
    first, second = selector.go_private(), selector.go_private()
    assert first.id != second.id
    assert (first.format_1, second.format_1) == (None, None)
    assert list(store.iterdir()) == []
    assert caplog.messages == [f"namespace {each.id.hex()} in a test" for each in (first, second)]


def test_ranks_with_one_secret_meet_in_one_private_namespace(selector, store, caplog):
    other_rank = NamespaceSelector(StoreConfig([store]), log_suffix=None)
    assert selector.go_private("one") == other_rank.go_private("one") != other_rank.go_private("2")
    assert len(caplog.messages) == 1
