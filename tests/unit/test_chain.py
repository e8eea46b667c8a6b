"""The hashes that name the prefixes of a sequence of tokens, in format 2."""

import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucm_adapt.chain import TokenChain, owner_tag
from ucm_adapt.keys import Medium


def sha(*fields):
    return hashlib.sha256(b"".join(len(f).to_bytes(8, "little") + f for f in fields)).digest()


def numbers(values):
    return b"".join(value.to_bytes(8, "little") for value in values)


def test_hashes_are_those_of_the_specification():
    """This follows docs/format.md alone. If it has to change, every stored chunk becomes a miss."""
    media = [Medium(20, 4, b"cat"), Medium(35, 9, b"dog")]
    chain = TokenChain(range(50), "sél", adapter=b"lora", media=media)
    seed = sha(b"ucm-adapt keys 2", "sél".encode(), b"lora")
    first = sha(seed, numbers(range(16)))
    second = sha(first, numbers(range(16, 32)), numbers([20, 4]) + b"cat")
    assert chain.at(5) == sha(seed, numbers(range(5)))
    assert chain.at_each(range(16, 33, 16)) == [first, second]
    assert chain.at(35) == sha(second, numbers(range(32, 35)))
    assert chain.at(36) == sha(second, numbers(range(32, 36)), numbers([35, 9]) + b"dog")
    assert chain.owner == sha(b"ucm-adapt keys 2", b"owner", "sél".encode())[:8]


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 2**31), min_size=1, max_size=70), st.data())
def test_a_token_changes_the_hash_of_every_prefix_that_has_it(tokens, data):
    at = data.draw(st.integers(0, len(tokens) - 1))
    ours, theirs = TokenChain(tokens), TokenChain([*tokens[:at], tokens[at] + 1, *tokens[at + 1 :]])
    for length in range(1, len(tokens) + 1):
        assert (ours.at(length) == theirs.at(length)) == (length <= at)


@pytest.mark.parametrize("block", [1, 8, 16, 48, 64])
def test_a_prefix_has_one_hash_at_every_block_size(block):
    lengths = range(block, 200, block)
    expected = [TokenChain(range(length)).at(length) for length in lengths]
    assert TokenChain(range(200)).at_each(lengths) == expected


def test_a_chain_follows_a_list_that_grows():
    tokens = list(range(20))
    chain = TokenChain(tokens)
    chain.at(20)
    with pytest.raises(ValueError, match="20 tokens has no prefix of 32"):
        chain.at_each(range(16, 33, 16))
    tokens += range(20, 40)
    assert chain.at(40) == TokenChain(range(40)).at(40)


def test_different_salts_give_different_hashes_and_owners():
    salts = [None, "a", "a\0", "\ud800", "\ud801"]
    assert len({TokenChain([1], salt).at(1) for salt in salts}) == len(salts)
    assert len(set(map(owner_tag, salts))) == len(salts)
