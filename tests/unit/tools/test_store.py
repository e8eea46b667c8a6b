"""`ucm-adapt store`, and the warning that a server logs if a similar namespace exists."""

import errno
import json
import os
import random
import struct
import threading
import time
import tracemalloc
from pathlib import Path

import pytest

from tests.block_files import block_files, flip_a_byte, truncate, zero_the_file
from tests.unit.store.test_store import crc32c
from ucm_adapt.cli import main
from ucm_adapt.keys import Namespace
from ucm_adapt.store import Memory, Outcome, Partition, Store, StoreConfig, manifests, mounts

PARTS = [100, 3000]
FILE_BYTES = 8192
HASHES = [random.Random(block).randbytes(32) for block in range(6)]


def namespace(model="llama", weights="aa", ranks=2, **changes):
    fields = {"engine": "an engine", "dtype": "float16", "model_config": {"rope_theta": 1e4}}
    fields["ranks"] = [{"weights": f"{weights}{rank}"} for rank in range(ranks)]
    return Namespace.of(fields | changes, first_written_for=model)


ONE, OTHER = namespace(), namespace(dtype="bfloat16")
FAR = namespace("qwen", "bb", engine="another", dtype="float32", model_config={"layers": 9})


def fill(stored, *roots, pipeline="Posix"):
    """Stores six blocks, and returns their files. Block n was last used n hours and 6 min ago."""
    config = StoreConfig(roots, store_pipeline=pipeline, io_direct=False)
    mounts.write_manifest(config, stored.id, stored.manifest)
    with Store(config) as store:
        memory = Memory.from_buffer(bytearray(b"kv" * (sum(PARTS) // 2)), PARTS)
        store.dump(Partition(stored.id, 1, 2), HASHES, memory, [0] * len(HASHES))
    files = []
    for hours, block in enumerate(HASHES):
        pattern = f"*/{stored.id.hex()}/*/{block.hex()}.1.2"
        files += [backdate(path, hours + 0.1) for root in roots for path in root.glob(pattern)]
    return files


def backdate(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2, follow_symlinks=False)
    return path


def modification_times(root):
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


@pytest.fixture
def tool(tmp_path, capsys):
    def run(action, *options, status=0, roots=(tmp_path,), form="json"):
        assert main(["store", action, *map(str, roots), *options, "--format", form]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if form == "json" else out

    return run


def test_ls_gives_model_size_and_age_over_all_roots(tmp_path, tool):
    roots = [tmp_path / "a", tmp_path / "b"]
    for root in roots:
        root.mkdir()
    fill(ONE, *roots)
    (entry,) = tool("ls", roots=[*roots, roots[0] / "ucm-adapt-v1"])["namespaces"]
    assert entry == {
        "namespace": ONE.id.hex(),
        "model": "llama",
        "engine": "an engine",
        "blocks": 6,
        "bytes": 6 * FILE_BYTES,
        "newest_age_s": pytest.approx(360, abs=100),
        "oldest_age_s": pytest.approx(5 * 3600 + 360, abs=100),
    }


def test_a_models_name_stays_text(tmp_path, tool):
    fill(namespace("a\x1b[2J\nb\ud800"), tmp_path)
    for action in ("ls", "explain"):
        assert r"a\x1b[2J\nb\ud800" in tool(action, form="text")


@pytest.mark.parametrize("pipeline", ["Posix", "Compress|Posix"])
def test_scrub_removes_the_damaged_and_nothing_else(tmp_path, tool, pipeline):
    intact, *damaged = fill(ONE, tmp_path, pipeline=pipeline)
    damages = [flip_a_byte, zero_the_file, truncate, lambda path: path.write_bytes(b"")]
    for damage, path in zip(
        [*damages, lambda p: p.write_bytes(intact.read_bytes())], damaged, strict=True
    ):
        damage(path)
    intact.with_name(f".tmp-{'0' * 32}").touch()  # a write in progress
    abandoned = [place / f".tmp-{'1' * 32}" for place in intact.parents[:2]]
    for path in abandoned:
        path.touch()
        backdate(path, 2)
    before = modification_times(tmp_path)
    preview = tool("scrub", "--dry-run")
    assert modification_times(tmp_path) == before
    assert tool("scrub") == preview | {"dry_run": False}
    assert {Path(each["path"]) for each in preview["damaged"]} == set(damaged)
    assert before.keys() - modification_times(tmp_path).keys() == {*damaged, *abandoned}
    assert intact.stat().st_mtime_ns == before[intact]
    assert "Checked 1 block (8.0 KiB): 0 damaged" in tool("scrub", form="text")


@pytest.mark.parametrize(
    ("offset", "value", "reason"),
    [(16, b"\2", "a newer ucm-adapt wrote it"), (96, b"\xff" * 8, "it is too large to check")],
)
def test_scrub_keeps_an_intact_file_that_it_cannot_verify(tmp_path, tool, offset, value, reason):
    path = fill(ONE, tmp_path)[0]
    data = bytearray(path.read_bytes())
    data[offset : offset + len(value)] = value
    struct.pack_into("<I", data, 8, crc32c(data[12:4096]))
    path.write_bytes(data)
    assert tool("scrub")["unverified"] == [{"path": str(path), "reason": reason}]
    assert path.exists()


def test_scrub_holds_one_large_file_at_a_time(tmp_path, tool):
    for path in fill(ONE, tmp_path):
        os.truncate(path, 32 << 20)
    tracemalloc.start()
    try:
        assert tool("scrub")["removed_blocks"] == 6
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_scrub_does_not_read_a_file_that_could_exhaust_memory(tmp_path, tool):
    path = fill(ONE, tmp_path)[0]
    os.truncate(path, 1 << 40)
    assert tool("scrub")["unverified"] == [
        {"path": str(path), "reason": "it is too large to check"}
    ]
    path.unlink()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--older-than", "3h"], 3),
        (["--older-than", "1d"], 6),
        (["--max-size", "39K"], 4),
        (["--max-size", "40KiB"], 5),
        (["--max-size", "0"], 0),
        (["--max-size", "32K", "--older-than", "2h"], 2),
    ],
)
def test_prune_keeps_the_latest_uses(tmp_path, tool, options, kept):
    files, other_files = fill(ONE, tmp_path), fill(OTHER, tmp_path)
    options = [*options, "--namespace", ONE.id.hex()[:6]]
    before = modification_times(tmp_path)
    preview = tool("prune", *options, "--dry-run")
    assert modification_times(tmp_path) == before
    assert tool("prune", *options) == preview | {"dry_run": False}
    assert preview["removed_bytes"] == (6 - kept) * FILE_BYTES
    assert block_files(tmp_path) == sorted(files[:kept] + other_files)


def test_prune_by_size_spans_namespaces_and_breaks_ties(tmp_path, tool):
    for path in fill(ONE, tmp_path) + fill(OTHER, tmp_path):
        os.utime(path, (1, 1))
    assert "Removed 4 blocks (32.0 KiB)" in tool("prune", "--max-size", "64K", form="text")


def test_prune_removes_a_whole_namespace(tmp_path, tool):
    (fill(ONE, tmp_path)[0].parents[1] / "lessons").touch()
    fill(OTHER, tmp_path)
    assert tool("prune", "--namespace", ONE.id.hex())["removed_blocks"] == 6
    assert os.listdir(tmp_path / "ucm-adapt-v1") == [OTHER.id.hex()]


def test_files_that_are_not_ours_are_never_touched(tmp_path, tool):
    block = fill(ONE, tmp_path)[0]
    fan_out, stored, top = block.parents[:3]
    outside = tmp_path / "outside"
    foreign_files = [
        *(
            fan_out / name
            for name in ("notes", f"{block.name}.bak", f"{'f' * 64}.0.0", ".tmp-mine")
        ),
        *(place / fan_out.name / block.name for place in (outside, top / "mine")),
        outside / f"{'0' * 64}.0.0",
        stored / "notes",
    ]
    for path in foreign_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    links = {
        block.with_suffix(".7"): foreign_files[0],
        stored / "000": outside,
        top / ("0" * 32): outside,
    }
    for link, target in links.items():
        link.symlink_to(target)
    os.mkfifo(pipe := block.with_suffix(".8"))
    untouched = [backdate(path, 99) for path in (*foreign_files, *links, pipe)]
    assert tool("scrub", status=1)["checked_blocks"] == 6
    assert tool("prune", "--older-than", "0s", status=1)["removed_blocks"] == 6
    errors = tool("prune", "--namespace", ONE.id.hex(), status=1)["errors"]
    assert errors == sorted(f"{link} is a link, and was not followed" for link in list(links)[1:])
    assert all(map(os.path.lexists, untouched))


def test_a_directory_that_cannot_be_listed_keeps_its_manifest(tmp_path, tool, monkeypatch):
    fan_out, scandir = fill(ONE, tmp_path)[0].parent, os.scandir

    def refuse(path):
        if path == fan_out:
            raise OSError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    report = tool("prune", "--namespace", ONE.id.hex(), status=1)
    assert report["errors"] == [f"cannot list {fan_out}: Permission denied"]
    assert (fan_out.parent / "manifest.json").exists()


def test_a_file_that_cannot_be_removed_is_reported(tmp_path, tool, monkeypatch):
    stuck, unlink = fill(ONE, tmp_path)[0], Path.unlink

    def refuse(path):
        if path == stuck:
            raise OSError(errno.EACCES, "Permission denied")
        unlink(path)

    monkeypatch.setattr(Path, "unlink", refuse)
    report = tool("prune", "--namespace", ONE.id.hex(), status=1)
    assert report["errors"] == [f"cannot remove {stuck}: Permission denied"]
    assert report["removed_blocks"] == 5
    assert (stuck.parents[1] / "manifest.json").exists()


def test_mistakes_remove_nothing(tmp_path, tool):
    block = fill(ONE, tmp_path)[0]
    before = modification_times(tmp_path)
    assert "say what to prune" in tool("prune", status=2)
    assert "no namespace starts" in tool("prune", "--namespace", "", status=2)
    assert "No such file" in tool("ls", roots=[tmp_path / "absent"], status=2)
    assert "inside a store" in tool("scrub", roots=[block.parents[1]], status=2)
    for option in ("--max-size", "--older-than"):
        with pytest.raises(SystemExit):
            tool("prune", option, "500")
    assert modification_times(tmp_path) == before


def test_the_tools_run_beside_a_server(tmp_path, tool):
    fill(ONE, tmp_path)
    stop, seen = threading.Event(), set()

    def serve():
        data = bytearray(random.Random(0).randbytes(sum(PARTS)) + bytes(sum(PARTS)))
        memory = Memory.from_buffer(data, PARTS)
        with Store(StoreConfig([tmp_path], store_pipeline="Posix", io_direct=False)) as store:
            while not stop.is_set():
                store.dump(Partition(ONE.id), HASHES, memory, [0] * 6).wait()
                load = store.load(Partition(ONE.id), HASHES[:1], memory, [1])
                load.wait()
                is_right = data[: sum(PARTS)] == data[sum(PARTS) :]
                seen.add((*load.outcomes(), is_right))
                data[sum(PARTS) :] = bytes(sum(PARTS))

    server = threading.Thread(target=serve)
    server.start()
    try:
        for _ in range(10):
            assert tool("scrub")["damaged"] == []
            tool("prune", "--max-size", "8K")
            tool("ls")
            tool("prune", "--namespace", ONE.id.hex())
            while not (tmp_path / "ucm-adapt-v1" / ONE.id.hex()).exists() and server.is_alive():
                time.sleep(0.001)
    finally:
        stop.set()
        server.join()
    assert (Outcome.OK, True) in seen <= {(Outcome.OK, True), (Outcome.MISSING, False)}


@pytest.mark.parametrize(
    ("other", "line"),
    [
        (OTHER, 'dtype is "float16", not "bfloat16"'),
        (namespace(weights="bb"), 'ranks[0].weights is "aa0", not "bb0"'),
        (namespace(ranks=1), "--tensor-parallel-size times --pipeline-parallel-size is 2, not 1"),
        (
            namespace(model_config={"rope_theta": 10000}),
            "model_config.rope_theta is 10000.0, not 10000",
        ),
        (namespace(draft=None), 'draft is "(absent)", not null'),
    ],
)
def test_explain_and_a_new_server_name_the_one_field(
    tmp_path, tool, caplog, monkeypatch, other, line
):
    monkeypatch.setattr(mounts, "_COMPARE_S", 60)
    for stored in (FAR, other):
        fill(stored, tmp_path)
    assert not caplog.text
    # Only the first start logs a warning.
    for _ in range(2):
        fill(ONE, tmp_path)
    (logged,) = caplog.messages
    assert f"shares no blocks with {other.id.hex()}, because {line}. " in logged
    text = tool("explain", "--namespace", ONE.id.hex(), form="text")
    assert text.endswith(f"{other.id.hex()} (llama), because\n  {line}\n")


def test_explain_says_what_it_cannot_compare(tmp_path, tool):
    assert "no server has started" in tool("explain", form="text")
    directories = [fill(stored, tmp_path)[0].parents[1] for stored in (ONE, OTHER, FAR)]
    by_id = {each["namespace"]: each for each in tool("explain")["namespaces"]}
    assert by_id[ONE.id.hex()]["differences"] == [
        {"field": "dtype", "value": "float16", "nearest_value": "bfloat16"}
    ]
    (directories[1] / "manifest.json").write_text('{"fields": ')
    (directories[2] / "manifest.json").unlink()
    text = tool("explain", form="text")
    assert all(part in text for part in ("is damaged", "has no manifest", "no other namespace"))
    assert [entry["blocks"] for entry in tool("ls")["namespaces"]] == [6, 6, 6]


def test_a_start_does_not_wait_for_the_comparison(tmp_path, monkeypatch):
    fill(OTHER, tmp_path)
    started, compared = threading.Event(), threading.Event()

    def slowly(*_):
        started.wait()
        compared.set()

    monkeypatch.setattr(manifests, "nearest", slowly)
    mounts.write_manifest(StoreConfig([tmp_path]), ONE.id, ONE.manifest)
    started.set()
    assert compared.wait(60)
