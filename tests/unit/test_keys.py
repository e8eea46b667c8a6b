"""The hashes that identify namespaces and blocks."""

import hashlib
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from ucm_adapt.keys import Chain, Medium, Namespace, digest

NAMESPACE = bytes(range(16))


def hashes(tokens, salt=None, namespace=NAMESPACE):
    chain = Chain(namespace, 4, salt)
    chain.extend(tokens, len(tokens) // 4)
    return chain.hashes


def test_keys_are_those_of_the_specification():
    """This follows docs/format.md alone. If it has to change, every stored block becomes a miss."""

    def sha(*fields):
        return hashlib.sha256(b"".join(len(f).to_bytes(8, "little") + f for f in fields)).digest()

    namespace = sha(b"ucm-adapt keys 1", b'{"a":[1,"\\u00e9"],"b":null}')[:16]
    assert Namespace.of({"b": None, "a": [1, "é"]}).id == namespace
    seed = sha(b"ucm-adapt keys 1", namespace, "sél".encode())
    first = sha(seed, b"".join(token.to_bytes(8, "little") for token in (1, 2, 3, 4)))
    second = sha(first, b"".join(token.to_bytes(8, "little") for token in (5, 6, 7, 8)))
    assert hashes(range(1, 11), "sél", namespace) == [first, second]


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 2**31), min_size=4, max_size=40), st.data())
def test_a_token_changes_its_own_block_and_every_later_one(tokens, data):
    at = data.draw(st.integers(0, len(tokens) - 1))
    changed = [*tokens[:at], tokens[at] + 1, *tokens[at + 1 :]]
    same = [a == b for a, b in zip(hashes(tokens), hashes(changed), strict=True)]
    assert same == [block < at // 4 for block in range(len(tokens) // 4)]


def test_a_chain_can_grow_a_block_at_a_time():
    chain = Chain(NAMESPACE, 4)
    for blocks in (1, 1, 0, 3):
        chain.extend(range(12), blocks)
    assert chain.hashes == hashes(range(12))


def test_different_salts_give_different_hashes():
    salts = [None, "a", "a\0", "\ud800", "\ud801"]
    assert len({hashes(range(4), salt)[0] for salt in salts}) == len(salts)


def test_fields_do_not_run_together():
    assert digest(b"ab", b"c") != digest(b"a", b"bc")


def test_notes_are_in_the_manifest_but_not_the_id():
    namespace = Namespace.of({"dtype": "bf16"}, first_written_for="/models/a")
    assert namespace.id == Namespace.of({"dtype": "bf16"}).id
    assert json.loads(namespace.manifest) == {
        "first_written_for": "/models/a",
        "fields": {"dtype": "bf16"},
    }


def test_adapters_images_and_lookahead_are_those_of_the_specification():
    def numbers(*values):
        return b"".join(value.to_bytes(8, "little") for value in values)

    media = [Medium(4, 2, b"cat"), Medium(6, 1, b"dog")]
    chain = Chain(NAMESPACE, 4, adapter=[b"rank 0", b"rank 1"], media=media, lookahead=1)
    chain.extend(range(12), 3)
    seed = digest(b"ucm-adapt keys 1", NAMESPACE, b"", b"rank 0", b"rank 1")
    first = digest(seed, numbers(0, 1, 2, 3, 4), numbers(4, 2) + b"cat")
    second = digest(first, numbers(4, 5, 6, 7, 8), numbers(6, 1) + b"dog")
    assert chain.hashes == [first, second]


def test_a_larger_block_has_the_hash_at_which_it_ends():
    chain = Chain(NAMESPACE, 4)
    chain.extend(range(28), 7)
    assert chain.of(8, 1, 9) == [chain.hashes[3], chain.hashes[5]]
