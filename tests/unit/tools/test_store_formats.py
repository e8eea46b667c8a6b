"""`ucm-adapt store` on a directory that has both formats."""

import json
import os
import shutil
import struct

import pytest

from tests.block_files import flip_a_byte, truncate
from tests.stored import contents
from tests.unit.store.test_store import crc32c
from ucm_adapt.cli import main
from ucm_adapt.keys import Namespace
from ucm_adapt.namespace.equivalence import normalize_model_config
from ucm_adapt.namespace.selection import NamespaceSelector
from ucm_adapt.store import StoreConfig, mounts


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(contents.ROOT, tmp_path / "root")


@pytest.fixture
def tool(capsys):
    def run(action, *arguments, form="json", status=0):
        assert main(["store", action, *map(str, arguments), "--format", form]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if form == "json" else out

    return run


def files(root, number):
    return sorted(root.glob(f"ucm-adapt-v{number}/*/???/*"))


def size(paths):
    return sum(path.stat().st_size for path in paths)


def test_ls_counts_chunks_and_blocks_apart(root, tool):
    by_format = {each.get("format", 1): each for each in tool("ls", root)["namespaces"]}
    assert (by_format[1]["blocks"], by_format[1]["bytes"]) == (6, size(files(root, 1)))
    expected = {"chunks": 4, "blocks": 0, "chunk_tokens": 32, "bytes": size(files(root, 2))}
    assert expected.items() <= by_format[2].items()
    assert "4 chunks and 6 blocks" in tool("ls", root, form="text").splitlines()[-1]


@pytest.mark.parametrize("number", [1, 2])
def test_one_format_is_chosen_by_its_directory_or_by_its_number(root, tool, number):
    (expected,) = os.listdir(root / f"ucm-adapt-v{number}")
    for arguments in ([root / f"ucm-adapt-v{number}"], [root, "--stored-format", number]):
        assert [each["namespace"] for each in tool("ls", *arguments)["namespaces"]] == [expected]
    assert "inside a store" in tool("ls", root / f"ucm-adapt-v{number}" / expected, status=2)


def test_scrub_removes_the_damaged_of_each_format(root, tool):
    flipped, cut_short, stolen, _ = files(root, 2)
    flip_a_byte(flipped)
    truncate(cut_short)
    renamed = stolen.rename(stolen.with_suffix("." + "0" * 16))  # to another owner
    flip_a_byte(block := files(root, 1)[0])
    text = tool("scrub", root, form="text")
    assert "Checked 4 chunks and 6 blocks" in text and "Removed 3 chunks and 1 block " in text
    assert (len(files(root, 2)), len(files(root, 1))) == (1, 5)
    assert not any(path.exists() for path in (flipped, cut_short, renamed, block))


def test_scrub_keeps_and_lists_a_newer_releases_chunk(root, tool):
    path = files(root, 2)[0]
    data = bytearray(path.read_bytes())
    data[16] = 3
    struct.pack_into("<I", data, 8, crc32c(data[12:4096]))
    path.write_bytes(data)
    reason = "a newer ucm-adapt wrote it"
    assert tool("scrub", root)["unverified"] == [{"path": str(path), "reason": reason}]
    assert path.exists()


def test_a_name_of_the_other_format_is_not_ours(root, tool):
    chunk, block = files(root, 2)[0], files(root, 1)[0]
    strays = [chunk.with_suffix(""), block.with_name(f"{block.name}.{'0' * 16}")]
    for path in strays:
        path.write_text("mine")
    tool("scrub", root)
    report = tool("prune", root, "--max-size", "0")
    assert (report["removed_chunks"], report["removed_blocks"]) == (4, 6)
    assert files(root, 2) + files(root, 1) == strays


def test_prune_by_size_takes_the_oldest_of_both_formats(root, tool):
    (old_chunk, *chunks), (old_block, *blocks) = files(root, 2), files(root, 1)
    for path in (old_chunk, old_block):
        os.utime(path, (1, 1))
    text = tool("prune", root, "--max-size", f"{size(chunks + blocks)}B", form="text")
    assert all(part in text for part in ("1 of 4 chunks", "1 of 6 blocks", "1 chunk and 1 block"))
    assert (files(root, 2), files(root, 1)) == (chunks, blocks)


def test_pruning_format_1_leaves_a_server_no_second_source(root, tool):
    chunks = files(root, 2)
    assert tool("prune", root, "--stored-format", 1)["removed_blocks"] == 6
    assert files(root, 2) == chunks
    selector = NamespaceSelector(StoreConfig([root]), log_suffix=None)
    assert selector.choose(contents.FIELDS, dict, 32).format_1 is None


def start(root, fields, chunk_tokens=256):
    """Publishes a launch's namespace in format 2. Its model does not read `context_len`."""

    def normalize(fields):
        ignored = ["context_len"] if fields["engine"].startswith("sglang") else []
        return fields | {"model_config": normalize_model_config(fields["model_config"], *ignored)}

    selector = NamespaceSelector(StoreConfig([root]), log_suffix=None)
    selection = selector.choose(fields, normalize, chunk_tokens, first_written_for="m")
    selector.publish(selection)
    return selection.id.hex()


def test_explain_and_a_new_server_name_the_chunk_size(store, tool, caplog, monkeypatch):
    monkeypatch.setattr(mounts, "_COMPARE_S", 60)
    fields = contents.FIELDS | {"engine": "vllm 1.0"}
    old = Namespace.of(fields)
    mounts.write_manifest(StoreConfig([store]), old.id, old.manifest)
    _, ours = start(store, fields), start(store, fields, 64)
    reason = "chunk_tokens, in whole blocks, is 64, not 256"
    assert f"because {reason}. " in caplog.text
    assert tool("explain", store, "--namespace", ours)["namespaces"][0]["reasons"] == [reason]


@pytest.mark.parametrize(
    ("engine", "config"),
    [("vllm 1.0", {"use_cache": True}), ("sglang 1.0", {"use_cache": True, "context_len": 9})],
)
def test_explain_compares_across_formats_only_what_shapes_kv(store, tool, engine, config):
    fields = contents.FIELDS | {"engine": engine, "model_config": config}
    same, other = (Namespace.of(fields | {"block_tokens": size}) for size in (16, 32))
    for old in (same, other):
        mounts.write_manifest(StoreConfig([store]), old.id, old.manifest)
    ours = start(store, fields)

    def explained(namespace):
        return tool("explain", store, "--namespace", namespace, form="text")

    assert f"has the same KV as {same.id.hex()}, in format 1." in explained(ours)
    assert f"has the same KV as {ours} (m), in format 2." in explained(same.id.hex())
    assert explained(other.id.hex()).endswith("-size is 32, not 16\n")
