"""What `ucm-adapt bench` reports, and that it leaves no files. No test asserts a speed."""

import errno
import functools
import json
import os
import signal
import sys

import pytest

from ucm_adapt.cli import main
from ucm_adapt.store import Faults, Store
from ucm_adapt.tools.bench import mount, raw

TINY = ["--block-size", "16K", "--fragments", "4", "--total-size", "128K", "--rounds", "2"]


@pytest.fixture
def bench(tmp_path):
    """Runs the command on a directory that is in use, and checks that it is left as it was."""
    existing = tmp_path / "ucm-adapt-v1" / "block"
    existing.parent.mkdir()
    existing.write_text("kept")
    yield lambda *options: main(["bench", str(tmp_path), *TINY, *options])
    assert sorted(tmp_path.rglob("*")) == [existing.parent, existing]
    assert existing.read_text() == "kept"


def test_text_has_a_row_for_each_operation(bench, capsys):
    assert bench() == 0
    title, _, _, *rows = capsys.readouterr().out.splitlines()
    assert "8 blocks of 16 KiB in 4 fragments" in title
    assert [row[:10].strip() for row in rows] == ["dump", "cold load", "warm load", "lookup"]


def test_json_holds_the_workload_and_figures_that_agree(bench, capsys):
    assert bench("--format", "json", "--buffered") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["blocks"], report["block_size"], report["direct_io"]) == (8, 16384, False)
    assert list(report["results"]) == ["dump", "cold_load", "warm_load", "lookup"]
    store, raw_files, ratio = report["results"]["dump"].values()
    assert store["gb_per_s"] == pytest.approx(8 * 16384 / store["seconds"] / 1e9)
    assert ratio == pytest.approx(raw_files["seconds"] / store["seconds"])


@pytest.mark.parametrize(
    ("options", "blocks_in_files"),
    [
        (["--chunk-blocks", "3"], [2, 3, 3]),
        (["--total-size", "512K"], 8 * [4]),
        (["--total-size", "4M"], 16 * [16]),
    ],
)
def test_the_store_and_the_raw_files_hold_the_same_chunks(
    bench, capsys, monkeypatch, options, blocks_in_files
):
    def count(directory):
        for pattern in ("raw/*", "ucm-adapt-v2/*/???/*"):
            found.append(sorted(path.stat().st_size // 16384 for path in directory.glob(pattern)))

    found = []
    monkeypatch.setattr(mount, "drop_from_page_cache", count)
    assert bench(*options, "--rounds", "1") == 0
    assert found == 2 * [blocks_in_files]
    assert f"{blocks_in_files[-1]} to a chunk" in capsys.readouterr().out


def test_blocks_that_are_not_whole_pages_use_buffered_io(bench, capsys):
    assert bench("--block-size", "3000", "--fragments", "3") == 0
    assert "buffered I/O" in capsys.readouterr().out


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_drawn_only_on_a_terminal(bench, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert bench("--format", "json") == 0
    out, err = capsys.readouterr()
    assert json.loads(out)
    assert ("50% dump" in err) == terminal


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(bench, capsys, monkeypatch, number):
    monkeypatch.setattr(mount, "drop_from_page_cache", lambda _: signal.raise_signal(number))
    # A shell starts its background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert bench() == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert capsys.readouterr().out == ""


def test_wrong_bytes_give_no_figures(bench, capsys, monkeypatch):
    def damage(directory):
        (directory / "raw" / "3").write_bytes(os.urandom(16384))

    monkeypatch.setattr(mount, "drop_from_page_cache", damage)
    assert bench() == 2
    out, err = capsys.readouterr()
    assert out == "" and "differ from those that were written" in err


def test_a_failing_mount_is_reported_with_its_cause(bench, capsys, monkeypatch):
    faults = Faults()
    faults.inject("write", error=errno.ENOSPC)
    monkeypatch.setattr(mount, "Store", functools.partial(Store, faults=faults))
    assert bench() == 2
    assert os.strerror(errno.ENOSPC) in capsys.readouterr().err


def test_a_mount_without_direct_io_is_recognised(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(raw.os, "open", refuse)
    assert not raw.supports_direct_io(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fragments", "5"], "does not divide into 5 equal fragments"),
        (["--chunk-blocks", "9"], "8 blocks fill no chunk of 9"),
        (["--total-size", "4K"], "holds no block of 16384"),
        (["--total-size", "1000000G"], "lower --total-size"),
    ],
)
def test_an_impossible_workload_is_refused(bench, capsys, options, message):
    assert bench(*options) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--block-size", "--fragments", "--total-size", "--rounds"])
@pytest.mark.parametrize("value", ["0", "-1", "1.5", "lots"])
def test_a_bad_number_is_a_usage_error(bench, capsys, option, value):
    with pytest.raises(SystemExit, match="2"):
        bench(f"{option}={value}")
    assert f"{option}: expected" in capsys.readouterr().err


def test_a_missing_directory_is_not_created(tmp_path, capsys):
    assert main(["bench", str(tmp_path / "absent")]) == 2
    assert "create or mount it" in capsys.readouterr().err
    assert not (tmp_path / "absent").exists()
