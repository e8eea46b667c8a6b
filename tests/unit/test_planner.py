"""Schedules that only some releases make, and only with unusual flags."""

import pytest

from ucm_adapt.vllm.planner.groups import Group, Groups, Keeps
from ucm_adapt.vllm.planner.planner import Launch, Planner
from ucm_adapt.vllm.planner.request_state import Inputs


class TrustingPool:
    """Has a block at every position, and calls each one cached."""

    def size(self):
        return 100

    def table(self, request_id, group, first, end=None):
        return list(range(first + 1, end + 1))

    def is_cached(self, block_id, tokens):
        return True

    def pin(self, block_ids):
        pass


@pytest.mark.parametrize(("stop", "saved"), [(32, [1, 2]), (24, [1])])
def test_a_state_that_a_step_left_behind_in_mid_block_is_not_saved(stop, saved):
    groups = Groups([Group(0, 16, Keeps.STATE, skipped=lambda tokens: tokens - 1)])
    planner = Planner(None, TrustingPool(), bytes(16), groups, Launch())
    planner.arrive("r", Inputs(range(40)), may_load=False)
    for start, end in [(0, 16), (16, stop), (stop, 40), (40, 41)]:
        planner.run("r", start, start, end)
    assert [id for save in planner.plan({}).saves for id in save.run.block_ids] == saved
