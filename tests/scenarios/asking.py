"""Asks any engine's server, and checks the answer against transformers."""

from tests.block_files import block_files
from tests.cpu_engines.models import Answer, prompt, reference
from tests.waiting import until

BLOCK = 128
NEW_TOKENS = 4


def three_blocks(seed):
    return prompt(3 * BLOCK + 20, seed)


def ask(server, model, tokens, **fields):
    """Whether the answer is that of an uncached run, and how many tokens came from the store."""
    *answer, stored = server.ask(tokens, NEW_TOKENS, **fields)
    return Answer(*answer).matches(reference(model, tokens, NEW_TOKENS)), stored


def hit(server, model, tokens, **fields):
    """The tokens from the store, of a request whose answer is right."""
    is_right, stored = ask(server, model, tokens, **fields)
    assert is_right
    return stored


def save(server, model, store, tokens, files=3, **fields):
    """Send a new prompt, and return the files that it leaves."""
    before = set(block_files(store))
    assert hit(server, model, tokens, **fields) == 0
    until(lambda: len(set(block_files(store)) - before) >= files)
    return sorted(set(block_files(store)) - before)
