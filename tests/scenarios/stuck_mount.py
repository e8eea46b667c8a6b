"""A mount that stops answering, and later answers again. This needs FUSE."""

import math
from concurrent.futures import ThreadPoolExecutor

from tests.mounts.fuse_mount import Mount
from tests.scenarios.asking import BLOCK, hit, save, three_blocks
from tests.waiting import until

STORED = three_blocks(0)
HEALTH = {"health_check_interval_s": 0.1, "health_check_timeout_s": 2, "initial_cooldown_s": 0}


class StuckMount:
    """Needs the fixture `reset_cache(server)`, which empties the engine's own cache."""

    def test_a_stuck_mount_costs_hits_and_nothing_else(self, launch, reset_cache, model, store):
        settings = {"store_pipeline": "Posix", "store_health": HEALTH, "io_direct": False}
        with (
            Mount(store, store.with_name("mount")) as mount,
            launch(model, mount.point, **settings) as server,
        ):
            save(server, model, store, STORED)
            reset_cache(server)
            mount.delay(math.inf)
            with ThreadPoolExecutor() as pool:
                prompts = [STORED, *map(three_blocks, range(1, 4))]
                assert list(pool.map(lambda tokens: hit(server, model, tokens), prompts)) == [0] * 4
            reset_cache(server)
            assert hit(server, model, STORED) == 0

            def hits_again():
                reset_cache(server)
                return hit(server, model, STORED) == 3 * BLOCK

            mount.delay(0)
            until(hits_again)
