"""A mount that goes from under a server with nothing to do, and comes back. Needs FUSE."""

import contextlib
from urllib.error import HTTPError

from tests.mounts.fuse_mount import Mount
from tests.scenarios.asking import BLOCK, hit, save, three_blocks
from tests.waiting import until

STORED = three_blocks(0)


def shows(server, state, health):
    """Waits until every rank's gauges say so, with no request to bring them."""

    def gauges():
        # They may not be there yet, and on a busy machine SGLang fails a slow scrape.
        with contextlib.suppress(ValueError, HTTPError):
            return server.metric("ucm:store_state"), server.metric("ucm:posix_store_health")

    return until(lambda: gauges() == (state, health), seconds=30)


class LostMount:
    """Needs the fixture `forget(server)`, and a `launch` whose server has metrics."""

    def test_an_idle_servers_gauges_follow_its_mount(self, launch, forget, model, store):
        with (
            Mount(store, store.with_name("mount")) as mount,
            launch(model, mount.point, store_pipeline="Posix", io_direct=False) as server,
        ):
            assert shows(server, state=0, health=1)
            save(server, model, store, STORED)
            forget(server)
            mount.unmount()
            assert shows(server, state=2, health=0)
            # This brings the workers' own state, which has to be taken back without a request too.
            assert hit(server, model, STORED) == 0
            assert not list(mount.point.iterdir())
            with Mount(store, mount.point) as again:
                assert shows(server, state=0, health=1)
                forget(server)
                assert hit(server, model, STORED) == 3 * BLOCK
                self.go_on(server, again)

    def go_on(self, server, mount):
        """What an engine has to add, on the same server."""
