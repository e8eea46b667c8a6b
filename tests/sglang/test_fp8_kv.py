"""KV of eight bits restarts and hits. Its rounding shows, so an uncached run is the reference."""

import pytest

from tests.block_files import block_files, forge_zeroed_kv
from tests.cpu_engines.models import Answer
from tests.scenarios.asking import BLOCK, NEW_TOKENS, three_blocks
from tests.sglang.launching import serve

pytestmark = pytest.mark.full

PROMPT = three_blocks(0)


def answer_of(server):
    *answer, loaded = server.ask(PROMPT, NEW_TOKENS)
    server.flush()
    return Answer(*answer), loaded


@pytest.mark.parametrize("kind", ["dense", "mla"])
def test_each_type_hits_only_its_own_bytes(model_of, store, kind):
    model, uncached = model_of(kind), {}
    for dtype in ("fp8_e4m3", "fp8_e5m2"):
        with serve(model, store, "--kv-cache-dtype", dtype) as server:
            uncached[dtype], loaded = answer_of(server)
            assert loaded == 0
    assert not uncached["fp8_e4m3"].matches(uncached["fp8_e5m2"])

    for dtype, expected in uncached.items():
        with serve(model, store, "--kv-cache-dtype", dtype) as server:
            answer, loaded = answer_of(server)
            assert (answer.matches(expected), loaded) == (True, 3 * BLOCK)
    for path in block_files(store):
        forge_zeroed_kv(path)
    with serve(model, store, "--kv-cache-dtype", dtype) as server:
        answer, loaded = answer_of(server)
        assert (answer.matches(expected), loaded) == (False, 3 * BLOCK)
