"""Finding a block's bytes from the shape and the strides of a layer's tensor."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.vllm.transfer.layout import (
    Page,
    StatePage,
    View,
    describe,
    layer_layout,
    state_layout,
)

BASE = 4096  # The address of every tensor here.


def view(shape, order, padding=0):
    """Returns a view whose axes lie in memory in `order`, outermost first."""
    strides, extent = [0] * 4, 1
    for axis in reversed(order):
        strides[axis] = extent + (padding if axis == 0 else 0)
        extent = strides[axis] * shape[axis]
    return View("layer", BASE, tuple(shape), tuple(strides), "bfloat16", 2)


@settings(derandomize=True, database=None)
@given(
    st.lists(st.integers(1, 3), min_size=5, max_size=5),
    st.permutations(range(4)),
    st.integers(0, 2),
)
def test_a_blocks_fragments_are_exactly_its_elements(sizes, order, padding):
    blocks, split, heads, tokens, channels = sizes
    tensor = view([blocks * split, heads, tokens, channels], order, padding)
    page = Page(heads, tokens * split, 2 * math.prod(sizes[1:]))
    fragments = layer_layout(tensor, page, blocks).fragments
    for block in range(blocks):
        indices = itertools.product(
            range(block * split, (block + 1) * split), range(heads), range(tokens), range(channels)
        )
        elements = [BASE + 2 * sum(map(int.__mul__, index, tensor.strides)) for index in indices]
        copied = [f.address + block * f.stride + i for f in fragments for i in range(0, f.size, 2)]
        assert copied == sorted(elements)


def test_a_dense_page_is_one_fragment_and_its_description_ignores_the_pools_size():
    small, large = (
        layer_layout(view([blocks, 3, 16, 128], [0, 2, 1, 3]), Page(3, 16, 12288), blocks)
        for blocks in (2, 182)
    )
    assert large.fragments == [(BASE, 12288, 12288)]
    assert describe([small, large]) == ["2 x bfloat16 N16 H3 C128"]


@pytest.mark.parametrize(
    ("shape", "strides", "reason"),
    [
        ((2, 4, 3, 16, 64), (1, 1, 1, 1, 1), r"expected \[blocks"),
        ((4, 16, 3, 128), (6144, 384, 128, 1), "3 heads and 16 tokens"),
        ((4, 3, 16, 64), (3072, 64, 192, 1), "12288 bytes"),
        ((4, 3, 16, 128), (3072, 128, 384, 1), "overlap"),
    ],
)
def test_a_layout_that_is_not_understood_is_refused(shape, strides, reason):
    with pytest.raises(UnsupportedError, match=reason):
        layer_layout(View("layer", BASE, shape, strides, "bfloat16", 2), Page(3, 16, 12288), 4)


STATE = StatePage(tokens=16, contents="float32 (3, 2) and float32 (4,)", size=40, padded_size=64)


def test_a_state_is_one_tensor_of_bytes_or_several_typed_tensors():
    whole = View("layer", BASE, (5, 1, 1, 40), (64, 40, 40, 1), "int8", 1)
    typed = [
        View("layer", BASE, (5, 3, 2), (16, 2, 1), "float32", 4),
        View("layer", BASE + 24, (5, 4), (16, 1), "float32", 4),
    ]
    assert state_layout([whole], STATE, 5).fragments == [(BASE, 40, 64)]
    assert state_layout(typed, STATE, 5).fragments == [(BASE, 24, 64), (BASE + 24, 16, 64)]


@pytest.mark.parametrize(
    ("shape", "strides", "reason"),
    [
        ((4, 40), (64, 1), "expected 5 blocks"),
        ((5, 40), (1, 5), "contiguous"),
        ((5, 40), (32, 1), "overlap"),
        ((5, 32), (64, 1), "expected 40 bytes"),
        ((5, 80), (80, 1), "expected 40 bytes"),
    ],
)
def test_a_state_that_is_not_understood_is_refused(shape, strides, reason):
    with pytest.raises(UnsupportedError, match=reason):
        state_layout([View("layer", BASE, shape, strides, "int8", 1)], STATE, 5)


def compressed_view(blocks, entries, stride):
    return View("layer", BASE, (blocks, 1, entries, 10), (stride, stride, 10, 1), "uint8", 1)


def test_a_compressed_page_is_copied_with_the_padding_that_kernels_use():
    page = Page(1, 256, 640, tokens_per_entry=4, used_padding=128)
    layout = layer_layout(compressed_view(5, 64, 2000), page, 5)
    assert layout.fragments == [(BASE, 768, 2000)]
    assert layout.description == "uint8 N64 C10 for 256 tokens padded to 768"
    with pytest.raises(UnsupportedError, match="padded to 768 bytes"):
        layer_layout(compressed_view(5, 64, 700), page, 5)


def test_a_view_of_the_kernels_blocks_shows_which_bytes_are_padding():
    page = Page(1, 256, 640, tokens_per_entry=4, used_padding=128)
    layout = layer_layout(compressed_view(10, 32, 384), page, 5)
    assert layout.fragments == [(BASE, 320, 768), (BASE + 384, 320, 768)]
