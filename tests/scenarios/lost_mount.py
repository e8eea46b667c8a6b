"""A mount that is unmounted under an idle server, and then mounted again. This needs FUSE."""

import contextlib
from urllib.error import HTTPError

from tests.mounts.fuse_mount import Mount
from tests.scenarios.asking import BLOCK, hit, save, three_blocks
from tests.waiting import until

STORED = three_blocks(0)


def await_gauges(server, state, health):
    """Waits until the server's gauges have these values, without sending it a request."""

    def gauges():
        # The gauges may not be exported yet, and on a busy machine SGLang fails a slow scrape.
        with contextlib.suppress(ValueError, HTTPError):
            return server.metric("ucm:store_state"), server.metric("ucm:posix_store_health")

    return until(lambda: gauges() == (state, health), seconds=30)


class LostMount:
    """Needs the fixture `reset_cache(server)`, and a `launch` that turns metrics on."""

    def test_an_idle_servers_gauges_follow_its_mount(self, launch, reset_cache, model, store):
        with (
            Mount(store, store.with_name("mount")) as mount,
            launch(model, mount.point, store_pipeline="Posix", io_direct=False) as server,
        ):
            assert await_gauges(server, state=0, health=1)
            save(server, model, store, STORED)
            reset_cache(server)
            mount.unmount()
            assert await_gauges(server, state=2, health=0)
            # This request makes the workers report the failure too. Their gauges then also have to
            # recover without another request.
            assert hit(server, model, STORED) == 0
            assert not list(mount.point.iterdir())
            with Mount(store, mount.point) as again:
                assert await_gauges(server, state=0, health=1)
                reset_cache(server)
                assert hit(server, model, STORED) == 3 * BLOCK
                self.check_after_recovery(server, again)

    def check_after_recovery(self, server, mount):
        """An engine's subclass can override this to run more checks on the same server."""
