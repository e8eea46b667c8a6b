"""Tables, progress lines and plots, and the rule that only a command loads their libraries."""

import subprocess
import sys

import pytest

from ucm_adapt import tables
from ucm_adapt.cli import main
from ucm_adapt.tools.output.progress import status_line
from ucm_adapt.tools.replay import plot


def test_a_cell_stays_text():
    rows = [["id", "model"], ["001e3", "[red]a\x1b[2J\nb"], ["0.10", "\x01"]]
    assert tables.plain(rows, right_aligned=[0]).split("\n") == [
        "   id  model",
        r"001e3  [red]a\x1b[2J\nb",
        r" 0.10  \x01",
    ]


def test_a_bar_in_a_markdown_cell_does_not_start_a_column():
    last_row = tables.markdown([["Work", "Ratio"], ["Cache|Posix", "1.100"]]).split("\n")[-1]
    assert last_row.split() == ["|", r"Cache\|Posix", "|", "1.100", "|"]


def test_an_empty_status_leaves_the_cursor_at_the_start_of_a_blank_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with status_line() as show:
        show("busy")
        show("")
        assert capsys.readouterr().err.endswith("busy\r    \r")


@pytest.mark.parametrize(
    ("name", "signature"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.SVG", b"<?xml")]
)
def test_one_point_can_be_plotted_in_each_format(tmp_path, name, signature):
    plot.draw(tmp_path / name, {"lru": {10**20: 0.0}}, 512)
    assert (tmp_path / name).read_bytes().startswith(signature)


def test_a_missing_matplotlib_is_reported_before_the_trace_is_read(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["replay", "absent", "--capacity", "1", "--plot", str(tmp_path / "a.svg")]) == 2
    assert "needs matplotlib" in capsys.readouterr().err


def test_importing_the_command_line_loads_no_library_for_output():
    code = "import sys, ucm_adapt.cli, ucm_adapt.tables; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "prometheus_client", "tabulate", "tqdm"} & set(loaded)
