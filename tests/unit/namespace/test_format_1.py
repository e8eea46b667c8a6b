"""Which format-1 namespace a launch reads, beside its own in format 2."""

import dataclasses
import json
import os
import threading

import pytest

from ucm_adapt.keys import Namespace
from ucm_adapt.namespace.selection import NamespaceSelector
from ucm_adapt.store import StoreConfig, mounts, names, policy_state
from ucm_adapt.store.manifests import Manifest
from ucm_adapt.vllm.namespace.equivalence import normalize

OTHER_RANKS = [{"weights": "b"}]


@pytest.fixture
def config(store):
    return StoreConfig([store])


def launch(length=4096, rope="default", **more):
    """Returns the fields of a vLLM server whose draft model has that maximum `length`."""
    draft = {"max_position_embeddings": length, "rope_parameters": {"rope_type": rope}}
    fields = {"model_config": {"use_cache": True}, "draft": ["eagle", 3, draft]}
    return fields | {"ranks": [{"weights": "a"}]} | more


def stored(config, fields):
    """Writes the manifest that the last release wrote for a launch, and returns its id."""
    namespace = Namespace.of(fields, first_written_for="model")
    mounts.write_manifest(config, namespace.id, namespace.manifest)
    return namespace.id


def choose(config, fields):
    return NamespaceSelector(config, log_suffix=None).choose(fields, normalize, 256)


def test_a_store_without_format_1_has_no_second_source(config):
    assert choose(config, launch()).format_1 is None


def test_a_launch_reads_its_own_id_from_any_root_even_without_a_manifest(tmp_path):
    roots = [tmp_path / "a", tmp_path / "b"]
    own = Namespace.of(launch()).id
    roots[0].mkdir()
    (roots[1] / names.FORMAT_1.top / own.hex()).mkdir(parents=True)
    assert choose(StoreConfig(roots), launch()).format_1 == own


def test_mooncake_may_always_have_the_launchs_blocks():
    config = StoreConfig((), store_pipeline="Mooncake", master_server_address="master:1")
    assert choose(config, launch()).format_1 == Namespace.of(launch()).id


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (launch(4096), launch(8192)),
        (launch(), launch(model_config={"use_cache": False})),
        (launch(kv_cache_dtype="fp8"), launch(kv_cache_dtype="fp8_e4m3")),
    ],
)
def test_equivalent_launches_have_the_same_namespaces(config, first, second):
    old = stored(config, first)
    assert choose(config, second) == choose(config, first)
    assert choose(config, second).format_1 == old != Namespace.of(second).id


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (launch(4096, "yarn"), launch(8192, "yarn")),
        (launch(4096), launch(8192, ranks=OTHER_RANKS)),
        (launch(4096, private="token"), launch(8192)),
        (launch(), launch(settings={"CacheConfig.mamba_cache_dtype": "float32"})),
        (launch(model_config={"theta": 1}), launch(model_config={"theta": True})),
        (launch(kv_cache_dtype="fp8"), launch(kv_cache_dtype="fp8_e5m2")),
    ],
)
def test_any_other_difference_keeps_launches_apart(config, first, second):
    stored(config, first)
    assert choose(config, second).format_1 is None
    assert choose(config, second).id != choose(config, first).id


@pytest.mark.parametrize("fields", [launch(later=1), launch(ranks=[{"weights": "a", "later": 1}])])
def test_a_launch_with_a_field_that_format_1_never_had_reads_none_of_it(config, fields, caplog):
    caplog.set_level("INFO", "ucm_adapt")
    stored(config, launch())
    stored(config, fields)
    assert choose(config, fields).format_1 is None
    assert "format 1 is not read, since its namespaces do not cover later" in caplog.text


def test_a_launch_says_why_it_reads_no_blocks_of_a_similar_one(config, caplog):
    caplog.set_level("INFO", "ucm_adapt")
    old = stored(config, launch(8192, dtype="half"))
    assert choose(config, launch(dtype="float")).format_1 is None
    because = 'dtype is "float", not "half"'
    assert caplog.messages == [
        f"the format-1 blocks of {old.hex()} are not read, because {because}"
    ]


def test_a_launch_prefers_its_own_id_to_an_equivalent_one(config):
    launches = [launch(2048), launch(4096)]
    ids = [stored(config, fields) for fields in launches]
    assert [choose(config, fields).format_1 for fields in launches] == ids
    assert choose(config, launch(8192)).format_1 == min(ids)


def test_a_policy_file_counts_until_format_2_has_its_own(tmp_path):
    config = StoreConfig((), store_pipeline="Cache", cache_policy_directory=str(tmp_path))
    first, old = choose(config, launch()), Namespace.of(launch()).id
    found = [first.format_1]
    for stored_as, namespace in ((names.FORMAT_1, old), (names.FORMAT_2, first.id)):
        path = policy_state.path_of(str(tmp_path), stored_as, namespace)
        path.parent.mkdir(parents=True)
        path.touch()
        found.append(choose(config, launch()).format_1)
    assert found == [None, old, None]


def test_a_manifest_counts_only_in_its_own_namespace(config):
    mounts.write_manifest(config, bytes(16), Namespace.of(launch(4096)).manifest)
    assert choose(config, launch(8192)).format_1 is None


@pytest.mark.parametrize("fields", [{}, {"model_config": 1, "draft": [1]}, {"draft": [1, 2, []]}])
def test_a_strange_manifest_is_passed_over(config, fields):
    mounts.write_manifest(config, bytes(16), json.dumps({"fields": fields}))
    assert choose(config, launch()).format_1 is None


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
    own, _ = (stored(config, fields) for fields in (launch(), launch(ranks=OTHER_RANKS)))
    reads = []
    monkeypatch.setattr(Manifest, "read", reads.append)
    assert choose(config, launch()).format_1 == own
    assert reads == []


def test_an_equivalent_namespace_is_found_though_other_manifests_are_late(
    impatient, released, monkeypatch, caplog
):
    old, read = stored(impatient, launch(4096)), Manifest.read
    for name in (bytes(16), b"\xff" * 16):
        mounts.write_manifest(impatient, name, Namespace.of(launch(ranks=OTHER_RANKS)).manifest)

    def read_slowly(directory):
        if directory.name != old.hex():
            released.wait()
        return read(directory)

    monkeypatch.setattr(Manifest, "read", read_slowly)
    assert choose(impatient, launch(8192)).format_1 == old
    assert "not all the manifests" in caplog.text
    assert "is not answering" not in caplog.text


def test_a_silent_mount_is_waited_for_once_and_may_have_the_blocks(
    impatient, released, monkeypatch, caplog
):
    stat = os.stat

    def stuck(path, **options):
        if names.FORMAT_1.top in str(path):
            released.wait()
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", stuck)
    assert choose(impatient, launch()).format_1 == Namespace.of(launch()).id
    assert caplog.text.count("is not answering") == 1


def test_a_launch_whose_manifest_is_beyond_the_limits_finds_no_equivalent(config, caplog):
    stored(config, launch())
    deep = launch(model_config=json.loads("[" * 40 + "]" * 40))
    assert choose(config, deep).format_1 is None
    assert "cannot be compared with stored ones: its manifest is nested" in caplog.text
