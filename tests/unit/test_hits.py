"""Where a hit can end, by the rule that both adapters use."""

from ucm_adapt.hits import StoredBlocks


def test_a_hit_ends_only_where_every_group_has_what_it_needs():
    blocks = StoredBlocks({"attention": range, "state": lambda end: range(end - 1, end)})
    blocks.add("attention", [0, 1, 2, 3, 5])
    blocks.add("state", [1, 3, 5])
    assert list(blocks.hit_ends(range(6, 0, -1))) == [4, 2]


def test_with_no_group_to_limit_it_a_hit_can_end_anywhere():
    assert list(StoredBlocks({}).hit_ends([3, 1])) == [3, 1]
