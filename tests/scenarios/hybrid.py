"""A hybrid model, whose hits need a recurrent state as well as the attention KV."""

from tests.block_files import (
    block_files,
    by_cache_group,
    count_blocks,
    flip_a_byte,
    forge_zeroed_kv,
)
from tests.cpu_engines.models import prompt
from tests.scenarios.asking import BLOCK, ask, hit
from tests.waiting import until

# A short convolution's state affects only the next few tokens. So the next turn adds just two, or a
# wrong state would not show in the answer.
SOUND, DAMAGED, ZEROED, MISSING = (prompt(3 * BLOCK, seed) for seed in range(4))
TURN = [7, 9]


def _save_states(server, model, store, tokens):
    """Sends a new prompt, and returns its states' files: those of the group with fewer blocks."""

    def groups():
        return by_cache_group(set(block_files(store)) - before)

    before = set(block_files(store))
    assert server.ask(tokens, 1)[2] == 0
    blocks = len(tokens) // server.block_tokens
    until(lambda: len(groups()) == 2 and count_blocks(groups()[1]) >= blocks)
    return groups()[0]


class Hybrid:
    """Saves four prompts, spoils the states of three, and continues each after a restart."""

    def test_the_next_turn_hits_with_its_state_and_only_with_it(self, launch, model_of, store):
        model = model_of("short convolution")
        with launch(model, store, hybrid=True) as server:
            _save_states(server, model, store, SOUND)
            faults = {flip_a_byte: DAMAGED, forge_zeroed_kv: ZEROED, type(store).unlink: MISSING}
            states = {fault: _save_states(server, model, store, p) for fault, p in faults.items()}
        for fault, paths in states.items():
            for path in paths:
                fault(path)

        with launch(model, store, hybrid=True) as server:
            hit(server, model, DAMAGED + TURN)
            assert "1 damaged" in server.log
            assert hit(server, model, MISSING + TURN) == 0
            assert ask(server, model, ZEROED + TURN) == (False, 3 * BLOCK)
            assert hit(server, model, SOUND + TURN) == 3 * BLOCK
