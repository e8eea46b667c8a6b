"""A server's way into its shared namespace, and into private ones."""

import pytest

from ucm_adapt.keys import Namespace
from ucm_adapt.log import logger
from ucm_adapt.namespace.selection import NamespaceSelector
from ucm_adapt.store import StoreConfig

FIELDS = {"engine": "any", "ranks": ["a"]}
OWN = Namespace.of(FIELDS, first_written_for="model")


@pytest.fixture
def selector(store, caplog):
    caplog.set_level("INFO", logger.name)
    return NamespaceSelector(StoreConfig([store]), OWN, " in a test")


def test_a_start_writes_the_manifest_and_logs_the_id(selector, store, caplog):
    assert selector.start(lambda fields: fields) == OWN
    assert [path.read_text() for path in store.glob("*/*/manifest.json")] == [OWN.manifest]
    assert caplog.messages == [f"namespace {OWN.id.hex()} in a test"]


def test_every_private_namespace_is_new_and_leaves_no_manifest(selector, store, caplog):
    first, second = selector.go_private(), selector.go_private()
    assert len({OWN.id, first.id, second.id}) == 3
    assert list(store.iterdir()) == []
    assert caplog.messages == [f"namespace {each.id.hex()} in a test" for each in (first, second)]


def test_ranks_with_one_secret_meet_in_one_private_namespace(selector, store, caplog):
    other_rank = NamespaceSelector(StoreConfig([store]), OWN, log_suffix=None)
    expected = Namespace.of(FIELDS | {"private": "secret"}, first_written_for="model")
    assert selector.go_private("secret") == other_rank.go_private("secret") == expected
    assert len(caplog.messages) == 1
