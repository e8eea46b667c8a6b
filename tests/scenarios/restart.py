"""Hits after a restart: of plain prompts, of salted ones, and of damaged blocks.

Starting a server is slow, so all these tests share one pair of starts. The first server fills the
store, and the second answers the tests, including any that an engine's suite adds.
"""

import pytest

from tests.block_files import flip_a_byte, forge_zeroed_kv, truncate, zero_the_file
from tests.scenarios.asking import BLOCK, ask, hit, save, three_blocks
from tests.waiting import until

DAMAGES = [flip_a_byte, truncate, zero_the_file]
PLAIN, ZEROED, SALTED, *DAMAGED = map(three_blocks, range(3 + len(DAMAGES)))


def fill(server, model, store):
    """Saves the prompts on the first server. Returns the files of those that tests tamper with."""
    save(server, model, store, PLAIN)
    save(server, model, store, SALTED, cache_salt="a")
    return {tuple(tokens): save(server, model, store, tokens) for tokens in (ZEROED, *DAMAGED)}


class AfterARestart:
    """Needs the fixtures `server`, the restarted server, and `files`, the result of `fill`."""

    def test_every_whole_block_hits_with_the_same_answer(self, server, model):
        assert hit(server, model, PLAIN) == 3 * BLOCK
        until(lambda: server.transferred("load") == (3, 3 * BLOCK * 3 * 2 * 64 * 4))

    def test_a_salt_hits_only_its_own_blocks(self, server, model):
        assert hit(server, model, SALTED, cache_salt="b") == 0
        assert hit(server, model, SALTED) == 0
        assert hit(server, model, PLAIN, cache_salt="a") == 0
        assert hit(server, model, SALTED, cache_salt="a") == 3 * BLOCK

    @pytest.mark.parametrize("damage", DAMAGES)
    def test_a_damaged_block_is_recomputed_and_written_again(self, server, model, files, damage):
        tokens = DAMAGED[DAMAGES.index(damage)]
        path = files[tuple(tokens)][1]
        damage(path)
        damaged = path.read_bytes()
        hit(server, model, tokens)
        assert " damaged" in server.log
        until(lambda: path.exists() and path.read_bytes() != damaged)

    def test_the_comparison_fails_on_zeroed_kv(self, server, model, files):
        forge_zeroed_kv(files[tuple(ZEROED)][1])
        assert ask(server, model, ZEROED) == (False, 3 * BLOCK)
