"""Today's code reads the stores in tests/stored. If one of these fails, users' caches go cold."""

import json
import shutil

import pytest

from tests.stored import contents, write_format_1, write_format_2
from tests.stored.write_format_2 import address, memory_of, select
from tests.waiting import until
from ucm_adapt.cli import main
from ucm_adapt.keys import Chain
from ucm_adapt.store import Outcome, Partition, Store, StoreConfig

SLOTS = range(contents.BLOCKS)


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(contents.ROOT, tmp_path / "root")


def format_1_address(namespace, salt):
    chain = Chain(namespace, contents.BLOCK_TOKENS, salt)
    chain.extend(contents.TOKENS, contents.BLOCKS)
    return Partition(namespace, contents.GROUP, contents.SHARD), chain.hashes


@pytest.mark.parametrize("pipeline", ["Posix", "Cache|Compress|Posix"])
@pytest.mark.parametrize("salt", contents.PIPELINES)
@pytest.mark.parametrize("number", [1, 2])
def test_a_launch_finds_and_loads_every_block(root, number, salt, pipeline):
    selection, buffer = select(root), bytearray(len(contents.kv()))
    where = (
        address(selection.id, salt) if number == 2 else format_1_address(selection.format_1, salt)
    )
    with Store(
        StoreConfig([root], store_pipeline=pipeline, cache_buffer_capacity_gb=0.01)
    ) as store:
        tasks = store.lookup(*where, timeout=60), store.load(*where, memory_of(buffer), SLOTS)
        assert all(task.wait() and set(task.outcomes()) == {Outcome.OK} for task in tasks)
    assert buffer == contents.kv()


@pytest.mark.parametrize("top", ["ucm-adapt-v2", "ucm-adapt-v1"])
def test_the_policy_goes_on_from_either_formats_file(root, top, caplog):
    caplog.set_level("INFO", "ucm_adapt")
    (path,) = root.glob(f"{top}/*/lessons")
    if top == "ucm-adapt-v1":
        shutil.rmtree(root / "ucm-adapt-v2")
    with Store(StoreConfig([root], cache_buffer_capacity_gb=0.01)) as store:
        selection = select(root)
        store.resume_policy(selection.id, selection.format_1)
        until(lambda: f"goes on from {path}" in caplog.text)


def test_the_tools_know_every_file(root, capsys):
    def run(action):
        assert main(["store", action, str(root), "--format", "json"]) == 0
        return json.loads(capsys.readouterr().out)

    scrub = run("scrub")
    assert (scrub["checked_chunks"], scrub["checked_blocks"]) == (4, 6)
    assert scrub["damaged"] == scrub["unverified"] == []
    assert [each["reasons"] for each in run("explain")["namespaces"]] == [[], []]


@pytest.mark.parametrize(("number", "writer"), [(1, write_format_1), (2, write_format_2)])
def test_todays_code_writes_the_same_names_and_uncompressed_bytes(store, number, writer):
    def files(root):
        top = root / f"ucm-adapt-v{number}"
        return {path.relative_to(top): path.read_bytes() for path in top.glob("*/???/*")}

    writer.write(store)
    kept, written = files(contents.ROOT), files(store)
    assert written.keys() == kept.keys()
    # Another release of zstd may compress the other salt's files in another way.
    assert sum(written[name] == kept[name] for name in kept) >= len(kept) // 2
