"""Decides whether a hit is loaded or computed, and which saves a slow store is spared.

    prefill_rate.py     how long the engine takes to compute tokens
    link.py             how long the workers take to read blocks, and what they are reading
    choice.py           which prefix of one hit pays, by those two
    policy.py           the loads that requests wait for: which start, and which are ended
    speed_checks.py     when to load a little anyway, to notice that storage has recovered
    rate_report.py      the metrics and the warning that tell the operator
    write_backlog.py    which saves storage would not get to in time

docs/load-or-compute.md describes the behaviour. Each class takes its clock as an argument.
"""
