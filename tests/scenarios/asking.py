"""Sends prompts to either engine's server, and compares its answers with those of transformers."""

from tests.block_files import block_files, count_blocks
from tests.cpu_engines.models import Answer, prompt, reference
from tests.waiting import until

BLOCK = 128
NEW_TOKENS = 4


def three_blocks(seed):
    """Returns a prompt that fills three blocks and a part of a fourth."""
    return prompt(3 * BLOCK + 20, seed)


def ask(server, model, tokens, **fields):
    """Returns whether the answer matches an uncached run, and how many tokens were loaded."""
    *answer, stored = server.ask(tokens, NEW_TOKENS, **fields)
    return Answer(*answer).matches(reference(model, tokens, NEW_TOKENS)), stored


def hit(server, model, tokens, **fields):
    """Asserts that the answer is right, and returns how many tokens came from the store."""
    is_right, stored = ask(server, model, tokens, **fields)
    assert is_right
    return stored


def save(server, model, store, tokens, blocks=3, **fields):
    """Sends a new prompt, waits until `blocks` blocks of it are stored, and returns their files."""
    before = set(block_files(store))
    assert hit(server, model, tokens, **fields) == 0
    until(lambda: count_blocks(set(block_files(store)) - before) >= blocks)
    return sorted(set(block_files(store)) - before)
