"""The trace recorder: its block ids, the order of its lines, and its limits."""

import json
import random
import threading

import pytest

from ucm_adapt import traces
from ucm_adapt.errors import ConfigError
from ucm_adapt.keys import Chain
from ucm_adapt.traces import BLOCK_TOKENS, Recorder

TOKENS = random.Random(0).choices(range(100_000), k=3 * BLOCK_TOKENS + 9)


def begin(recorder, tokens):
    return recorder.begin(Chain(bytes(16), BLOCK_TOKENS), tokens)


def lines_of(recorder):
    recorder.close(60)
    return [json.loads(line) for line in recorder.path.read_text().splitlines()]


def test_ids_are_equal_as_far_as_prompts_are(tmp_path):
    recorder = Recorder(str(tmp_path / "new"), 1 << 20)
    for tokens in (TOKENS, TOKENS[:1024], TOKENS[:1030], [*TOKENS[:600], 0, *TOKENS[601:]]):
        begin(recorder, tokens).output_length = 5
    whole, even, ragged, changed = lines = lines_of(recorder)
    assert list(whole) == ["timestamp", "input_length", "output_length", "hash_ids"]
    assert [len(line["hash_ids"]) for line in lines] == [4, 2, 3, 4]
    ids = whole["hash_ids"]
    assert even["hash_ids"] == ragged["hash_ids"][:2] == ids[:2]
    assert ragged["hash_ids"][2] != ids[2]
    assert set(changed["hash_ids"]) & set(ids) == {ids[0]}
    assert all(0 <= id < 2**53 for line in lines for id in line["hash_ids"])


def test_lines_are_in_order_of_arrival_and_only_for_requests_that_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "_INTERVAL_S", 0.001)
    recorder = Recorder(str(tmp_path), 1 << 20)
    first, _, third = (begin(recorder, TOKENS[:length]) for length in (1, 2, 3))
    third.output_length = 0
    while len(recorder._held) < 3:
        assert not recorder.path.read_text()
    first.output_length = 7
    lines = lines_of(recorder)
    assert [(line["input_length"], line["output_length"]) for line in lines] == [(1, 7), (3, 0)]
    assert lines[0]["timestamp"] <= lines[1]["timestamp"]


def test_a_request_that_never_ends_holds_back_a_bounded_number_of_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MAX_HELD_LINES", 2)
    recorder = Recorder(str(tmp_path), 1 << 20)
    slow = begin(recorder, TOKENS[:9])
    for _ in range(4):
        begin(recorder, TOKENS[:1]).output_length = 1
    while not recorder.path.read_text():
        pass
    slow.output_length = 1
    lengths = [line["input_length"] for line in lines_of(recorder)]
    assert sorted(lengths) == [1, 1, 1, 1, 9] and lengths[0] == 1


def test_a_stuck_disk_costs_lines_and_no_wait(tmp_path, monkeypatch):
    stuck, mended, write = threading.Event(), threading.Event(), Recorder._write
    monkeypatch.setattr(traces, "MAX_QUEUED_TOKENS", 2 * len(TOKENS))
    monkeypatch.setattr(Recorder, "_write", lambda *a: stuck.set() or (mended.wait() and write(*a)))
    recorder = Recorder(str(tmp_path), 1 << 20)
    stuck.wait()
    for _ in range(10):
        begin(recorder, TOKENS).output_length = 1
    mended.set()
    assert (len(lines_of(recorder)), recorder.left_out) == (2, 8)


def test_the_file_stops_at_its_capacity_with_a_whole_line(tmp_path):
    recorder = Recorder(str(tmp_path), 1000)
    for _ in range(50):
        begin(recorder, TOKENS).output_length = 1
    assert lines_of(recorder) and recorder.path.stat().st_size <= 1000


def test_a_directory_that_cannot_be_made_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r'cannot record traces in ".*file/x": Not a directory'):
        Recorder(str(tmp_path / "file" / "x"), 1000)
