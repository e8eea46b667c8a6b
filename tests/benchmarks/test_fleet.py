"""The fleet benchmark cuts its slice and counts its figures as the manual says, and still runs."""

import argparse
import json

import pytest

from benchmarks import fleet
from benchmarks.fleet import sweep
from benchmarks.fleet.contenders import Ours, Peer
from benchmarks.fleet.hardware import NFS
from benchmarks.fleet.requests import Answer, Arrival
from benchmarks.fleet.runs import Run, summarise
from benchmarks.fleet.trace import middle_slice
from ucm_adapt.tools.bench.workload import BenchError

# The prompts' lengths and ids. The last id of a prompt stands for less than a whole block.
EARLIER = [(2100, [0, 1, 2, 3, 4]), (1100, [0, 5, 6]), (600, [7, 8])]
SERVED = [(2600, [0, 1, 2, 3, 9, 10]), (1100, [0, 11, 12]), (1600, [0, 11, 13, 14])]
BEST_HIT_RATIO = (4 + 1 + 2) * 512 / 5300


@pytest.fixture
def trace(tmp_path):
    lines = (
        json.dumps({"input_length": tokens, "output_length": 2, "hash_ids": ids})
        for tokens, ids in EARLIER + SERVED
    )
    (path := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    return path


def test_only_the_stored_prefixes_that_the_slice_can_hit_are_written(trace):
    served = middle_slice(trace, 3)
    assert [each.prompt_tokens for each in served.earlier] == [2048, 512]
    assert [len(each.prompt) for each in served.arrivals(1)] == [2600, 1100, 1600]
    assert served.earlier[0].arrival(0).prompt == served.arrivals(1)[0].prompt[:2048]
    assert served.best_hit_ratio == BEST_HIT_RATIO


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("[1]", "trace.jsonl:1: expected a JSON object"),
        ('{"input_length": 9, "hash_ids": [1]}', "KeyError: 'output_length'"),
        ('{"input_length": 600, "output_length": 1, "hash_ids": [1]}', "but hash_ids has 1"),
        ('{"input_length": 9, "output_length": 1000000, "hash_ids": [1]}', "longer than"),
        ('{"input_length": 9, "output_length": 1, "hash_ids": [1]}', "second half needs 2"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(trace, line, message):
    trace.write_text(line)
    with pytest.raises(BenchError, match=message):
        middle_slice(trace, 2)


def test_a_request_that_was_cut_off_counts_its_wait_and_none_of_its_tokens():
    arrivals = [Arrival(0, [1] * 98), Arrival(4, [2] * 500)]
    figures = summarise(arrivals, [Answer(49, 1.0, 2.0, 2), Answer()], 10, 0.5)
    assert (figures.tokens_per_s, figures.median_s, figures.hit_ratio) == (10, 3.5, 0.5)
    assert figures.was_cut_off


def test_the_sweep_varies_the_best_chunk_size_and_keeps_each_costs_winner():
    def measure(runs):
        return {run: run.contender for run in runs}

    run = Run(Ours(), NFS, 1)
    costs = [lambda peer: abs(peer.chunk_tokens - 1000), lambda peer: -peer.threads]
    assert sweep.best_peers(measure, {run: costs}) == {run: [Peer(1024), Peer(1024, 64)]}


def test_every_contender_serves_a_slice_from_a_warm_store(trace, tmp_path):
    fleet.add_arguments(parser := argparse.ArgumentParser())
    options = ["--requests", "3", "--storage", "nvme", "--peer-chunk-tokens", "512"]
    rows = list(fleet.measure(parser.parse_args([str(trace), *options]), tmp_path))
    assert not any("cut off" in row.work + row.baseline for row in rows)
    peer, plain = (row for row in rows if row.work == "NVMe, hit ratio")
    assert peer.reference == pytest.approx(100 * BEST_HIT_RATIO)
    assert peer.measured > plain.reference
