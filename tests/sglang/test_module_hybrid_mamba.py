"""Hybrid models need no patch: SGLang's own radix tree asks the backend for their states."""

import pytest

from tests.block_files import block_files, chunk_file, forge_zeroed_kv
from tests.cpu_engines.models import prompt
from tests.scenarios.asking import NEW_TOKENS, ask, hit
from tests.scenarios.hybrid import TURN, Hybrid
from tests.sglang.launching import serve
from tests.sglang.stored_layout import assert_describes_the_models_kv

pytestmark = pytest.mark.full


class TestHybrid(Hybrid):
    pass


def test_a_hit_ends_at_any_state_that_was_kept_inside_a_chunk(model_of, store):
    model, first = model_of("short convolution"), prompt(307)
    with serve(model, store, hybrid=True, chunk_tokens=None) as server:
        server.ask(first, 1)
        server.flush()
        assert_describes_the_models_kv(block_files(store), model, first)
        second = first + prompt(500, 1)
        answer, _, stored = server.ask(second, NEW_TOKENS)
        assert stored == len(first)
        for tokens, state in [
            (second + answer + TURN, len(second) + NEW_TOKENS - 1),
            (second[:800] + TURN, len(first)),  # its attention KV is stored for two more chunks
        ]:
            server.flush()
            assert hit(server, model, tokens) == state
        server.flush()
        forge_zeroed_kv(chunk_file(store, first, group=1))
        assert ask(server, model, first + TURN) == (False, len(first))
