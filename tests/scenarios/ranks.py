"""Tensor parallelism over two ranks, each of which stores its own shard of every block."""

from tests.block_files import count_blocks, flip_a_byte, shard_of
from tests.scenarios.asking import BLOCK, hit, save, three_blocks

SOUND, HALF_DAMAGED, HALF_MISSING = map(three_blocks, range(3))


class TwoRanks:
    """If one rank's shard is damaged or missing, both ranks have to recompute that block."""

    def test_each_rank_keeps_its_shard_and_a_fault_in_one_is_a_miss_on_both(
        self, launch, model, store
    ):
        with launch(model, store, ranks=2) as server:
            files = [save(server, model, store, p, 6) for p in (SOUND, HALF_DAMAGED, HALF_MISSING)]
        by_shard = [[path for path in files[0] if shard_of(path) == shard] for shard in (0, 1)]
        assert list(map(count_blocks, by_shard)) == [3, 3]
        flip_a_byte(next(path for path in files[1] if shard_of(path) == 1))
        next(path for path in files[2] if shard_of(path) == 0).unlink()

        with launch(model, store, ranks=2) as server:
            hit(server, model, HALF_DAMAGED)
            assert "1 damaged" in server.log
            assert hit(server, model, HALF_MISSING) < 3 * BLOCK
            assert hit(server, model, SOUND) == 3 * BLOCK
