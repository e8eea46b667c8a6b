"""The text that describes a block's bytes, and the descriptions that are refused."""

import json

import pytest

from ucm_adapt.store.layout import Array, Heads, Opaque, describe

FIELDS = {
    "layers": (4,),
    "heads": Heads(2, 2, 8),
    "dtype": "bfloat16",
    "axes": (("token", 16), ("head", 2), ("channel", 8)),
    "channels": (("key", 6), ("value", 2)),
}
SIZE = 16 * 2 * 8 * 2


def array(**changes):
    return Array(**FIELDS | changes)


def test_the_text_is_that_of_the_specification():
    assert json.loads(describe([array(), Opaque(100)], SIZE + 100)) == {
        "version": 1,
        "arrays": [
            {
                "layers": [4],
                "heads": {"first": 2, "held": 2, "total": 8},
                "dtype": "bfloat16",
                "axes": [["token", 16], ["head", 2], ["channel", 8]],
                "channels": [["key", 6], ["value", 2]],
                "draft": False,
            },
            {"opaque": 100},
        ],
    }


def test_only_neighbours_that_are_alike_are_joined():
    arrays = [array(), array(layers=(7,)), array(layers=(0,), draft=True), Opaque(1), Opaque(2)]
    first, draft, opaque, last = json.loads(describe([*arrays, array()], 4 * SIZE + 3))["arrays"]
    assert (first["layers"], first["axes"][:2]) == ([4, 7], [["layer", 2], ["token", 16]])
    assert (draft["layers"], opaque, last["layers"]) == ([0], {"opaque": 3}, [4])


def test_a_block_that_is_all_opaque_has_no_text():
    assert describe([Opaque(1), Opaque(2)], 3) == ""


def test_a_layout_has_to_cover_the_block():
    with pytest.raises(ValueError, match=f"{SIZE} bytes does not describe blocks of {SIZE + 1}"):
        describe([array()], SIZE + 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "uint8"}, "elements of the type uint8"),
        ({"heads": Heads(7, 2, 8)}, "8 KV heads has no 2 heads from head 7"),
        ({"heads": Heads(0, 4, 8)}, "do not hold 4 heads"),
        ({"layers": (1, 2)}, "do not hold 2 layers"),
        ({"channels": (("key", 6),)}, "do not hold 6 channels"),
        ({"channels": (("scale", 8),)}, "of the kind scale"),
        ({"axes": (("block", 2), *FIELDS["axes"])}, "the axis block"),
    ],
)
def test_an_inconsistent_array_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        array(**changes)
