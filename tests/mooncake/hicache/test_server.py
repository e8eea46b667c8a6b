"""Real SGLang servers share blocks through Mooncake."""

from tests.cpu_engines.models import make_model
from tests.cpu_engines.sglang_server import backend
from tests.mooncake.cluster import Cluster
from tests.scenarios.asking import BLOCK, hit, three_blocks
from tests.sglang.launching import serve_with
from tests.waiting import until

PROMPT = three_blocks(0)


def test_a_second_server_hits_and_outlives_the_master(tmp_path):
    model = make_model(tmp_path / "model")
    with Cluster(tmp_path) as cluster:
        cluster.start()
        settings = {"store_pipeline": "Mooncake", "master_server_address": cluster.address}
        flags = backend(settings | {"global_segment_size_gb": 0})
        with serve_with(model, tmp_path, *flags) as first:
            assert hit(first, model, PROMPT) == 0
            first.await_saved(3)

        with serve_with(model, tmp_path, *flags) as second:

            def stored():
                second.flush()
                return hit(second, model, PROMPT)

            assert stored() == 3 * BLOCK
            cluster.master.kill()
            assert stored() == 0
            cluster.master.start()
            until(lambda: stored() == 3 * BLOCK, seconds=120)
