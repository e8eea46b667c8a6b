"""Each patch, with and without it. Outside its range, the engine has to manage alone."""

import contextlib

import pytest

from tests.engines.harness import BLOCK, is_needed, patches
from tests.engines.oracle import prompt


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_load_is_not_stranded_behind_a_request_that_does_not_fit(start, patched, policy):
    stored = prompt(5 * BLOCK + 1)
    start().answer(stored)
    engine = start(blocks=20, changes={"scheduler_config.policy": policy})
    with patches() if patched else contextlib.nullcontext():
        # The large request comes first, but its lookup is slow, so the small one takes blocks.
        engine.lookup_faults.inject("stat", delay_ms=1000)
        large = engine.add(prompt(17 * BLOCK, seed=1))
        engine.run_until(lambda: engine.lookup_faults.calls("stat"))
        engine.lookup_faults.heal()
        engine.ranks[0].faults.inject("read", hang=True)
        small = engine.add(stored)
        engine.run_until(lambda: engine.used_blocks)
        assert (engine.used_blocks, large.computed) == (5, 0)
        engine.await_lookups()
        engine.heal()

        if patched or not is_needed("failure_recovery", "stranded_loads"):
            engine.drain()
            assert small.given == 5 * BLOCK
        else:
            engine.run_until(lambda: engine.scheduler.finished_recving_kv_req_ids)
            for _ in range(50):
                engine.step()
            assert small.computed == large.computed == 0
