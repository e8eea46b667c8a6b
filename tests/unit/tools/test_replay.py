"""`ucm-adapt replay`. The eviction policies themselves are tested in store/tests."""

import json
import random
import sys
from xml.etree import ElementTree

import pytest

from ucm_adapt.cli import main
from ucm_adapt.keys import Chain
from ucm_adapt.traces import BLOCK_TOKENS, Recorder

CHAINS = [[1, 2], [3], [1, 2], [3], [1, 2]]


def line(ids, **changes):
    return json.dumps({"input_length": 512 * len(ids), "hash_ids": ids, **changes})


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(f"{line(chain)}\n" for chain in CHAINS))
    return path


@pytest.fixture
def replay(capsys):
    def run(*arguments):
        assert main(["replay", *map(str, arguments), "--format", "json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def lru(replay):
    def run(capacity, *arguments):
        (point,) = replay(*arguments, "--capacity", capacity, "--policy", "lru")
        return point["hit_ratio"]

    return run


def test_every_policy_runs_at_every_capacity(trace, replay):
    ratios = {"lru": (2, 5), "learned": (2, 5), "optimal": (4, 5)}
    assert replay(trace, "--capacity", "2,3") == [
        {"policy": policy, "capacity": capacity, "hit_ratio": hits / 8}
        for policy, both in ratios.items()
        for capacity, hits in zip((2, 3), both, strict=True)
    ]


def test_lru_matches_a_model_and_learned_lies_between_it_and_optimal(trace, replay):
    rng = random.Random(0)
    documents = [int(300 ** rng.random()) for _ in range(3000)]
    chains = [[*range(10 * d, 10 * d + 1 + d % 5), -1 - n] for n, d in enumerate(documents)]
    trace.write_text("\n".join(map(line, chains)))
    cached, hits = [], 0
    for chain in chains:
        hits += next(i for i, block in enumerate(chain) if block not in cached)
        cached = [*chain, *(block for block in cached if block not in chain)][:60]
    lru, learned, optimal = (point["hit_ratio"] for point in replay(trace, "--capacity", 60))
    assert lru == hits / sum(map(len, chains))
    assert 1.2 * lru < learned < optimal


def test_replay_reads_what_the_recorder_writes(tmp_path, lru):
    tokens = random.Random(0).choices(range(1000), k=3 * BLOCK_TOKENS + 9)
    recorder = Recorder(str(tmp_path), 1 << 20)
    for prompt in (tokens, tokens[:5], tokens, [*tokens[:600], 1000, *tokens[601:1024]]):
        recorder.begin(Chain(bytes(16), BLOCK_TOKENS), prompt).output_length = 1
    recorder.close(60)
    assert lru(100, recorder.path) == (3 + 1) / 8


def test_several_traces_merge_by_time(tmp_path, lru):
    one, other = tmp_path / "one", tmp_path / "other"
    one.write_text(f"{line([1], timestamp=0)}\n{line([1], timestamp=2)}\n")
    other.write_text(f"{line([2], timestamp=1)}\n{line([2], timestamp=3)}\n")
    assert (lru(1, one), lru(1, one, other), lru(2, one, other)) == (0.5, 0, 0.5)


def test_a_chunk_hits_only_as_a_whole(trace, lru):
    trace.write_text("\n".join(map(line, [[1, 2, 3], [1, 2, 3, 4, 5], [1, 6]])))
    assert lru(9, trace) == lru(9, trace, "--chunk-tokens", 256) == (3 + 1) / 10
    assert lru(9, trace, "--chunk-tokens", 1024) == 3 / 10


def test_block_tokens_is_the_size_of_the_traces_blocks(trace, lru, caplog):
    trace.write_text(f"{line([1, 2, 3], input_length=40)}\n{line([1, 4, 3], input_length=40)}")
    assert lru(9, trace, "--block-tokens", 16) == 1 / 4
    assert not caplog.text
    assert lru(9, trace, "--block-tokens", 32) == 1 / 2
    assert "trace.jsonl:1 has more hash_ids" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_that_windows_saved_reads_the_same(trace, lru, encoding):
    trace.write_text(trace.read_text() + "\n \n", encoding, newline="\r\n")
    assert lru(3, trace) == 5 / 8


def test_ids_can_be_text_or_of_any_width(trace, lru):
    trace.write_text("\n".join(map(line, [[7, "a", 2**70], [7, "a", 2**70 + 2**64], [7]])))
    assert lru(9, trace) == 3 / 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (line([1])[:-3], "expected a JSON object on each line ("),
        ("[" * 100_000, "expected a JSON object on each line ("),
        ("[1]", "expected a JSON object on each line, not [1]"),
        ('{"input_length": 512}', "hash_ids is missing"),
        (line([1.5]), "hash_ids must be a list of whole numbers or strings, not [1.5]"),
        (line([1], input_length=-1), "input_length must be a number of tokens, not -1"),
        (line([1], input_length=True), "input_length must be a number of tokens, not true"),
        (line([1], input_length=1024), "1024 tokens are 2 blocks of 512, but hash_ids has 1"),
        (line([1], timestamp="noon"), 'timestamp must be a number, not "noon"'),
        (line([1]), "timestamp is missing, but other requests have one"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named(trace, capsys, text, message):
    trace.write_text(f"{line([1], timestamp=0)}\n\n{text}\n")
    assert main(["replay", str(trace), "--capacity", "1"]) == 2
    assert f"{trace}:3: {message}" in capsys.readouterr().err


def test_a_trace_without_blocks_has_no_ratio(trace, capsys):
    for text, message in (
        ("", "no requests"),
        (line([1], input_length=9), "no prompt has a whole"),
    ):
        trace.write_text(text)
        assert main(["replay", str(trace), "--capacity", "1"]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("capacity", ["0", "-1", "2,000", "1,,2", "1.5"])
def test_a_bad_capacity_is_refused(trace, capsys, capacity):
    with pytest.raises(SystemExit):
        main(["replay", str(trace), f"--capacity={capacity}"])
    assert "argument --capacity" in capsys.readouterr().err


def test_the_table_the_plot_and_the_progress(trace, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    plot = tmp_path / "plot.svg"
    assert main(["replay", str(trace), "--capacity", "3,2", "--plot", str(plot)]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[1].split() == ["2", "1024", "0.2500", "0.2500", "0.5000"]
    assert "optimal at 2 blocks" in err
    lines = ElementTree.parse(plot).findall("{*}polyline")
    optimal, _, lru = ([float(p.split(",")[1]) for p in e.get("points").split()] for e in lines)
    # In SVG, y grows downwards.
    assert lru[0] > optimal[0] > optimal[1] == lru[1]


@pytest.mark.parametrize("name", ["plot.txt", "absent/plot.svg"])
def test_a_plot_that_cannot_be_drawn_is_refused_first(tmp_path, capsys, name):
    assert main(["replay", "absent", "--capacity", "1", "--plot", str(tmp_path / name)]) == 2
    assert "cannot plot to" in capsys.readouterr().err
