"""Decode and prefill context parallelism (DCP and PCP), with the oracle on every rank."""

import errno
import os
from collections import Counter

import pytest

from tests.block_files import block_files, forge_zeroed_kv, shard_of
from tests.engines.scheduler import test_random_schedules as schedules
from tests.engines.support.context_parallel import ContextParallelEngine, Sizes, divided
from tests.engines.support.oracle import WrongKV, prompt
from ucm_adapt.cli import main
from ucm_adapt.errors import UnsupportedError

pytestmark = pytest.mark.usefixtures("patched")

DCP = Sizes(tensor=2, decode=2)
LAUNCHES = {
    "mla, dcp on half of the ranks": ("mla", Sizes(tensor=4, decode=2, interleave=4)),
    "gqa, dcp": ("dense", DCP),
    "hybrid, dcp": ("gated delta", DCP),
    "indexer, dcp": ("deepseek v3.2", DCP),
    "mla, pcp": ("mla", Sizes(prefill=2)),
    "mla, pcp and dcp": ("mla", Sizes(tensor=2, decode=2, prefill=2)),
}
each_launch = pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        pytest.param(kind, sizes, id=name, marks=pytest.mark.full if index else ())
        for index, (name, (kind, sizes)) in enumerate(LAUNCHES.items())
    ],
)


@pytest.fixture
def kind():
    return "mla"


@pytest.fixture
def sizes():
    return DCP


@pytest.fixture
def template(template, sizes):
    return divided(template, sizes)


@pytest.fixture
def start(template, store, sizes):
    engines = []

    def start(sizes=sizes, **options):
        engines.append(ContextParallelEngine(divided(template, sizes), store, sizes, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCHEDULES", 12))))
@each_launch
def test_no_schedule_gives_wrong_kv_or_leaks_a_block(start, store, template, kind, seed):
    schedules.test_no_schedule_gives_wrong_kv_or_leaks_a_block(start, store, template, kind, seed)


@each_launch
def test_a_load_that_fails_on_any_one_rank_is_computed(start, template, sizes):
    hit = 3 * template.block_size
    tokens = prompt(hit + template.block_size - 1)
    start().answer(tokens)
    assert start().answer(tokens).cached_tokens == hit
    for rank in range(sizes.tensor * sizes.prefill):
        engine = start()
        engine.ranks[rank].faults.inject("read", error=errno.EIO)
        assert engine.answer(tokens).computed_tokens == len(tokens)


@pytest.mark.parametrize(
    ("sizes", "shards"),
    [
        (Sizes(tensor=8, decode=2), [0, 1]),
        (Sizes(tensor=4, decode=4), [0, 1, 2, 3]),
        (Sizes(tensor=2, prefill=2), [0]),
        (Sizes(tensor=2, decode=2, prefill=2), [0, 2]),
        (Sizes(tensor=2, decode=4, prefill=2), [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_each_share_of_mla_is_written_once_and_all_are_needed(start, store, template, shards):
    tokens, cold = prompt(4 * template.block_size + 1), start()
    cold.answer(tokens)
    assert Counter(map(shard_of, block_files(store))) == dict.fromkeys(shards, 4)
    assert sum(rank.faults.calls("rename") for rank in cold.ranks) == 4 * len(shards)
    assert start().answer(tokens).cached_tokens == len(tokens) - 1
    for shard in shards:
        path = next(path for path in block_files(store) if shard_of(path) == shard)
        sound = path.read_bytes()
        forge_zeroed_kv(path)
        with pytest.raises(WrongKV):
            start().answer(tokens)
        path.write_bytes(sound)


@pytest.mark.parametrize(
    ("other", "flag"),
    [
        (Sizes(tensor=2, decode=2, interleave=4), "--cp-kv-cache-interleave-size"),
        (Sizes(tensor=2), "--decode-context-parallel-size"),
        (Sizes(decode=2, prefill=2), "--prefill-context-parallel-size"),
    ],
)
def test_a_server_that_divides_its_blocks_in_another_way_misses(start, store, capsys, other, flag):
    tokens = prompt(100)
    start().answer(tokens)
    assert start(sizes=other).answer(tokens).cached_tokens == 0
    assert main(["store", "explain", str(store)]) == 0
    assert f"{flag} " in capsys.readouterr().out


def test_it_is_refused_on_an_npu(start, template, monkeypatch):
    monkeypatch.setattr(template.core.vllm_config.device_config, "device_type", "npu")
    with pytest.raises(UnsupportedError, match="context parallelism on an NPU"):
        start()
