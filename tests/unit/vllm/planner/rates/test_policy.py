"""Which loads start, how long they are, and which are ended. The engine prefills 20k a second."""

import pytest

from tests.unit.vllm.planner.rates.world import DENSE, HYBRID, IN_FLIGHT, LONG, World, hit, measure
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.vllm.planner.rates.rate_report import RateReport

# In tokens a second. For an 8B model, these are 125 MB/s, 0.5 GB/s and 10 GB/s.
SLOWEST, SLOW, FAST = 950, 3800, 76_000


class TestOffers:
    @pytest.mark.parametrize(
        ("load", "end"), [(SLOWEST, 0), (9500, 0), (16_000, LONG), (FAST, LONG), (None, LONG)]
    )
    def test_a_hit_is_declined_only_on_clear_evidence(self, load, end):
        assert World(load).end_of(hit()) == end

    def test_what_is_in_memory_is_loaded_all_the_same(self):
        assert World(SLOWEST).end_of(hit(in_memory=8192)) == 8192
        assert World(SLOWEST).end_of(hit(in_memory=LONG)) == LONG

    def test_a_short_load_goes_ahead(self):
        assert World(SLOWEST).end_of(hit(tokens=512)) == 512
        assert World(SLOWEST).end_of(hit(tokens=1024)) == 0
        assert World(9500).end_of(hit(tokens=1024)) == 1024  # It loses only 50 ms.

    def test_a_decode_servers_load_goes_ahead_and_is_never_ended(self):
        world = World(SLOWEST)
        assert world.start(hit(is_handoff=True)).end == LONG
        assert world.policy.end_step() == []

    def test_the_prefix_that_arrives_while_the_engine_is_busy_is_loaded(self):
        world = World(SLOW)
        world.running = [range(LONG)]
        first = world.start(hit("a"))
        assert first.end == pytest.approx(SLOW * LONG / 20_000, abs=256) and first.end % 256 == 0
        # The next has the link after the first, while the engine computes the rest of the first.
        assert world.start(hit("b")).end == pytest.approx(
            SLOW * (LONG - first.end) / 20_000, abs=400
        )
        assert world.policy.end_step() == []

    @pytest.mark.parametrize(("busy_prompts", "end"), [(1, 0), (5, LONG)])
    def test_a_hybrid_loads_all_or_nothing(self, busy_prompts, end):
        world = World(SLOW, groups=HYBRID)
        world.running = [range(LONG)] * busy_prompts
        assert world.end_of(hit(in_memory=1024)) == end

    def test_a_link_that_pays_takes_a_burst_of_equal_hits(self):
        world = World(25_000)
        assert [world.start(hit(str(n))).end for n in range(20)] == [LONG] * 20
        assert world.policy.end_step() == []

    def test_a_link_that_pays_takes_a_small_hit_beside_a_large_one(self):
        world = World(25_000)
        world.start(hit("large", 128_000))
        assert world.end_of(hit("small", 2048)) == 2048

    def test_a_hit_does_not_count_the_read_that_it_shares_as_a_queue(self):
        world = World(9500)
        world.start(hit("large", is_handoff=True))
        assert world.end_of(hit("other", 1024)) == 0
        assert world.end_of(hit("sharing", 1024, first_chunk=b"large")) == 1024

    @pytest.mark.parametrize(
        ("next_prompt", "loads"), [(LONG, True), (4 * LONG, False), (0, False)]
    )
    def test_without_prefetches_a_request_lets_one_go_first_that_is_no_longer(
        self, next_prompt, loads
    ):
        world = World(SLOW, may_prefetch=False)
        assert bool(world.end_of(hit(), next_prompt=next_prompt)) is loads

    def test_a_server_that_has_never_prefilled_computes_the_end_of_a_slow_load(self):
        assert World(SLOW, prefill=None).end_of(hit()) == LONG - 1024
        assert World(SLOW, prefill=None).end_of(hit(rest=1024)) == LONG
        assert World(FAST, prefill=None).end_of(hit()) == LONG

    def test_no_hit_is_given_up_for_a_measurement_that_could_not_change_the_choice(self):
        assert World(25_000, prefill=None).end_of(hit(tokens=4 * LONG)) == 4 * LONG
        for prefill, end in (2000, LONG), (8000, LONG - 1024):
            world = World(SLOW, prefill=None)
            for _ in range(2):
                world.prefill.add([range(1024)], 1024 / prefill)
            assert world.end_of(hit()) == end

    def test_a_long_load_is_layerwise_only_while_the_link_is_known_to_pay(self):
        world = World(None)
        offer = world.policy.offer(hit())
        assert world.policy.allows_layerwise(world.policy.offer(hit(tokens=1024)))
        assert not world.policy.allows_layerwise(offer)
        world.policy.on_started(offer.load)
        assert world.policy.allows_layerwise(offer)
        measure(world.link, SLOW)
        assert not world.policy.allows_layerwise(offer)


class TestThePool:
    def test_waiting_loads_hold_at_most_half_and_go_in_order(self):
        world = World(None, pool_tokens=5 * LONG)
        assert [world.start(hit(id)) is None for id in "abc"] == [False, False, True]
        assert world.start(hit("smaller", 4096)) is None
        assert world.start(hit("short", 512)).end == 512
        world.policy.end_step()
        world.policy.on_arrived("a")
        assert world.start(hit("c")).end == LONG

    def test_one_load_may_hold_any_share(self):
        assert World(FAST, pool_tokens=LONG + 16).start(hit()).end == LONG


class TestEnding:
    @pytest.mark.parametrize(("pending", "ended"), [(0.9, ["r"]), (0.01, [])])
    def test_a_load_is_ended_if_its_rest_is_computed_sooner(self, pending, ended):
        world = World(None)
        world.start(hit())
        measure(world.link, SLOW)
        world.progress(r=pending)
        assert world.policy.end_step() == ended

    @pytest.mark.parametrize(("pending", "ended"), [(0.9, ["r"]), (0.2, [])])
    def test_a_hybrids_load_is_ended_only_if_all_of_it_is_computed_sooner(self, pending, ended):
        world = World(None, groups=HYBRID)
        world.start(hit())
        measure(world.link, SLOW)
        world.progress(r=pending)
        assert world.policy.end_step() == ended

    def test_the_only_load_goes_on_until_the_engine_is_about_to_be_free(self):
        world = World(None)
        world.start(hit())
        measure(world.link, SLOWEST)
        world.running = [range(2 * LONG)]
        assert world.policy.end_step() == []
        world.running = [range(8192)]
        assert world.policy.end_step() == ["r"]

    def test_of_seven_loads_some_go_on_while_the_engine_computes_the_others(self):
        world = World(None)
        for request_id in "abcdefg":
            world.start(hit(request_id))
        measure(world.link, SLOW)
        # The fourth arrives by its turn, and the last is in nobody's way.
        assert world.policy.end_step() == list("abcef")


class TestSpeedChecks:
    def test_with_a_memory_tier_they_are_prefetches_with_pauses(self):
        world, started = World(SLOW), []
        for second in range(20):
            world.clock.now += 1
            assert world.end_of(hit()) == 0
            if tokens := world.policy.speed_check_tokens(hit()):
                started.append((second, tokens))
        assert started == [(second, IN_FLIGHT) for second in (0, 6, 12, 18)]

    def test_without_one_they_are_loads_that_get_a_moment(self):
        world = World(SLOWEST, may_prefetch=False)
        assert world.start(hit()).end == 0
        world.clock.now += 10
        assert world.start(hit()).end == LONG
        world.clock.now += 0.2
        assert world.policy.end_step() == []
        world.clock.now += 0.1
        assert world.policy.end_step() == ["r"]
        world.link.remove("r")
        world.policy.remove("r")
        assert world.end_of(hit("next")) == 0


@pytest.mark.parametrize(("load", "ahead", "end"), [(FAST, 0, LONG), (SLOW, 0, 0), (SLOW, 1, 6144)])
def test_a_prefetch_takes_what_arrives_before_its_requests_turn(load, ahead, end):
    assert World(load).policy.prefetch_end(hit(), [range(LONG)] * ahead) == end


def test_the_operator_gets_one_warning_and_gauges_that_follow_the_link(caplog):
    world, metrics, levels = World(None), Metrics(), []
    report = RateReport(DENSE, world.prefill, world.link, metrics, False, world.clock)
    for load in FAST, SLOW, FAST, SLOW:
        measure(world.link, load)
        world.clock.now += 1
        report.update()
        levels.append(metrics.level(catalogue.TOO_SLOW))
    assert levels == [0, 1, 0, 1]
    assert metrics.level(catalogue.LOAD_RATE) == SLOW
    assert metrics.level(catalogue.PREFILL_RATE) == 20_000
    assert caplog.text.count("too slow to pay: it loads 3800 tokens a second") == 1
