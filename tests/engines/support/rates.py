"""Tells a harness engine its two rates, so that a test need not wait for them to be measured."""

from ucm_adapt.vllm.messages import LinkReading, Report


def set_rates(engine, load=None, prefill=None):
    """Both are in tokens a second. They hold for the test, unless a quick read ends them."""
    side = engine.scheduler.connector._scheduler
    if prefill is not None:
        side._prefills.rate._samples.clear()
        side._prefills.on_step = lambda step: None
        for depth in (2**power for power in range(4, 14)):
            for _ in range(2):
                side._prefills.rate.add([range(depth)] * 100, 100 * depth / prefill)
    if load is not None:
        side.planner._choices._link._ranks.clear()
        for rank, worker in enumerate(engine.ranks):
            meter = worker.transfers._link
            sizes, seconds = meter._block_bytes, 10_000
            token_bytes = sum(sizes[group.index] / group.block_tokens for group in _grown(side))
            arrived = int(load * seconds * token_bytes)
            reading = LinkReading(
                rank, sizes, meter._in_flight_bytes, seconds, seconds, arrived, -1, {}
            )
            side.apply_report(Report(link=[reading]))


def _grown(side):
    """The groups whose blocks grow with a hit's length, or else the window."""
    return side._groups.full_attention or side._groups.windowed
