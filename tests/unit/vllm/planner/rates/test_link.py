"""What the scheduler concludes from the workers' readings."""

import pytest

from tests.unit.vllm.planner.engine import BLOCK
from tests.unit.vllm.planner.rates.world import IN_FLIGHT, LONG, measure, reading
from ucm_adapt.vllm.messages import Progress
from ucm_adapt.vllm.planner.rates.link import Link

BLOCKS = {0: LONG // BLOCK}


def rates(link):
    """The best and the likely rate, in tokens a second."""
    return [LONG / seconds for seconds in link.cost(BLOCKS)]


def test_a_brief_stall_is_no_evidence():
    link = Link(1)
    measure(link, 0, seconds=0.8)
    assert not link.is_known and link.cost(BLOCKS).at_best == 0


def test_small_loads_that_wait_for_latency_do_not_speak_against_large_ones():
    link = Link(1)
    measure(link, 5000, seconds=60, use=1 / 16)
    best, likely = rates(link)
    assert best > 16 * 5000 and likely == pytest.approx(5000)


def test_the_reads_in_flight_count_as_if_they_were_about_to_end():
    link = Link(1)
    measure(link, 0, seconds=2)
    assert rates(link)[0] == pytest.approx(IN_FLIGHT / 2)


def test_the_slowest_rank_sets_the_rate():
    link = Link(2)
    measure(link, 100_000, rank=0)
    measure(link, 4000, rank=1)
    assert rates(link)[1] == pytest.approx(4000)


def test_the_rate_follows_a_link_that_slows_down():
    link = Link(1)
    measure(link, 100_000, seconds=600)
    measure(link, 1000, seconds=3)
    assert rates(link)[0] < 12_000


@pytest.mark.parametrize(
    ("arrived", "seconds", "is_forgotten"),
    [(4096, 0.1, True), (4096, 4, False), (256, 0.001, False)],
)
def test_one_quick_read_of_some_size_ends_the_evidence(arrived, seconds, is_forgotten):
    link = Link(1)
    measure(link, 1000)
    link.add(reading(reads={0: Progress(0, arrived, seconds)}))
    assert link.is_known is not is_forgotten


def test_a_read_that_is_only_somewhat_quicker_becomes_the_evidence():
    link = Link(1)
    measure(link, 4000)
    link.add(reading(reads={0: Progress(0, 4096, 0.5)}))
    assert rates(link)[1] == pytest.approx(8192)


def test_a_read_is_queued_until_every_rank_has_ended_it():
    link = Link(2)
    measure(link, 4096)
    link.start("r", b"", BLOCKS, is_prefetch=False)
    link.add(reading(rank=0))  # This rank has yet to hear of the read.
    assert [read.share for read in link.queue()] == [1]
    link.add(reading(rank=0, latest_read=0))
    link.add(reading(rank=1, latest_read=0, reads={0: Progress(0.25, 0, 1)}))
    assert [read.cost.likely for read in link.queue()] == [pytest.approx(2)]
    link.add(reading(rank=1, latest_read=0))
    assert link.is_idle


def test_reads_of_one_prefix_cost_as_one_and_a_load_keeps_its_prefetchs_place():
    link = Link(1)
    measure(link, 4096)
    for request_id, first_chunk in ("a", b"shared"), ("b", b"shared"), ("c", b"other"):
        link.start(request_id, first_chunk, BLOCKS, is_prefetch=True)
    link.start("a", b"shared", BLOCKS, is_prefetch=False)
    costs = [(read.request_id, round(read.cost.likely)) for read in link.queue()]
    assert costs == [("a", 8), ("b", 0), ("c", 8)]
