"""Finds a block's bytes in the engine's tensors, from the tensors' shapes and strides.

The result is a list of fragments, each of them a contiguous run of bytes. Block `b` has its run at
`address + b * stride`. A page whose bytes are contiguous is one fragment. If the heads are the
outermost axis, there is a fragment for each head.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Fragment

_AXIS_NAMES = {"S": "token", "H": "head", "N": "token", "C": "channel"}


@dataclass(frozen=True)
class Page:
    """What one attention layer holds for one block, as the engine declares it."""

    heads: int
    tokens: int
    size: int  # In bytes, with any scales, and without padding.
    tokens_per_entry: int = 1  # Compressed KV has one entry for several tokens.
    head_slots: int | None = None  # The length of the heads' axis, if that is not `heads`.
    used_padding: int = 0  # The bytes after `size` in which kernels may keep a part of the KV.


@dataclass(frozen=True)
class StatePage:
    """One layer's recurrent state, as the engine declares it."""

    tokens: int  # The block size of the state's cache group.
    contents: str  # The dtypes and shapes of the state's tensors, as text.
    size: int  # In bytes.
    padded_size: int  # With the padding that makes the page as large as the other groups' pages.
    used_padding: int = 0  # The bytes of padding that the engine hands over as part of the state.


@dataclass(frozen=True)
class View:
    """Describes one of a layer's tensors, without torch. As in torch, strides count elements."""

    layer: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    element_size: int


@dataclass(frozen=True)
class LayerLayout:
    """Where one layer's page lies, and what its bytes mean."""

    fragments: list[Fragment]
    # This goes into the namespace. It is equal for two layers exactly when their stored bytes mean
    # the same, whatever the pool's size. It has the axes in memory order, outermost first:
    # "bfloat16 N16 H3 C128" is 16 tokens, each with 3 heads of 128 channels.
    description: str
    # The same axes by name and length, for a page that is one `[heads, tokens, channels]` view.
    axes: tuple[tuple[str, int], ...] = ()

    @property
    def size(self) -> int:
        """The bytes of the page."""
        return sum(fragment.size for fragment in self.fragments)


def layer_layout(view: View, page: Page, blocks: int) -> LayerLayout:
    """Reads a `[blocks, heads, tokens, channels]` view in any physical order, or refuses it.

    `blocks` and `page` are in the scheduler's blocks, but the view is in the attention kernel's,
    which can be smaller. A page of 48 tokens is then, for example, 3 kernel blocks of 16.
    """
    refuse = functools.partial(_refusal, view)
    slots, entries = page.head_slots or page.heads, page.tokens // page.tokens_per_entry
    if len(view.shape) == 3 and slots == 1:  # Older releases give MLA no axis for heads.
        (count, *rest_of_shape), (step, *rest_of_strides) = view.shape, view.strides
        view = replace(view, shape=(count, 1, *rest_of_shape), strides=(step, 0, *rest_of_strides))
    elif len(view.shape) == 4 and slots == view.shape[2] == 1:  # Ascend has MLA's tokens first.
        view = _with_heads_first(view)
    if len(view.shape) != 4 or 0 in view.shape:
        raise refuse("expected [blocks, heads, tokens, channels]")
    kernel_blocks, heads, tokens, channels = view.shape
    split, rest = divmod(entries, tokens)
    if rest or kernel_blocks != blocks * split or heads != slots:
        raise refuse(f"expected {blocks} blocks of {slots} heads and {entries} tokens")
    if split * heads * tokens * channels * view.element_size != page.size:
        raise refuse(f"expected {page.size} bytes a block")

    # The axes within a page are S (its kernel blocks), H (heads), N (tokens) and C (channels).
    steps = [stride * view.element_size for stride in view.strides]
    axes = _by_step(zip(steps, (split, heads, tokens, channels), "SHNC", strict=True))
    if _overlaps(_by_step([*axes, (steps[0] * split, blocks, "B")]), view.element_size):
        raise refuse("its elements overlap")
    order = " ".join(f"{name}{count}" for _, count, name in reversed(axes))
    named_axes = tuple((_AXIS_NAMES[name], count) for _, count, name in reversed(axes))
    # A layout takes the outer of two token axes for the higher digit, which S has to be.
    if "S" in order and "N" in order and order.index("S") > order.index("N"):
        named_axes = ()

    # The innermost axes merge into one contiguous run of bytes. Each combination of indices on the
    # remaining axes is a fragment of that length.
    run = view.element_size
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    offsets = itertools.product(*(range(0, step * n, step) for step, n, _ in reversed(axes)))
    fragments = [Fragment(view.address + sum(at), run, steps[0] * split) for at in offsets]
    layout = LayerLayout(fragments, f"{view.dtype} {order}", named_axes)
    if page.tokens_per_entry > 1:
        layout = LayerLayout(fragments, f"{layout.description} for {page.tokens} tokens")
    # A view of whole pages hides where the kernel's blocks lie in them, so the padding is copied
    # too. A view that is split into those blocks has their true addresses.
    return _with_padding(layout, view, page) if page.used_padding and split == 1 else layout


def paired_layout(views: Sequence[View], page: Page, blocks: int) -> LayerLayout:
    """Reads a layer of vllm-ascend that has two tensors: K and V, or MLA's latent and rotary parts.

    Each tensor is `[blocks, tokens, heads, channels]`, or has its heads first.
    """
    layouts = []
    for view in views:
        if len(view.shape) != 4:
            raise _refusal(view, "expected [blocks, tokens, heads, channels]")
        if view.shape[1] == view.shape[2] > 1:
            raise _refusal(view, "its heads cannot be told from its tokens: change --block-size")
        size = page.heads * page.tokens * view.shape[3] * view.element_size
        ordered = view if view.shape[1] == page.heads else _with_heads_first(view)
        layouts.append(layer_layout(ordered, Page(page.heads, page.tokens, size), blocks))
    fragments = [fragment for each in layouts for fragment in each.fragments]
    if sum(fragment.size for fragment in fragments) != page.size:
        raise _refusal(views[0], f"expected {page.size} bytes a block in K and V together")
    return LayerLayout(fragments, " and ".join(each.description for each in layouts))


def state_layout(views: Sequence[View], page: StatePage, blocks: int) -> LayerLayout:
    """Reads a state that is one tensor of bytes, or several tensors with their own dtypes."""
    fragments = []
    for view in views:
        if not view.shape or view.shape[0] != blocks:
            raise _refusal(view, f"expected {blocks} blocks")
        stride, *steps = (step * view.element_size for step in view.strides)
        size = view.element_size
        for step, count in zip(reversed(steps), reversed(view.shape), strict=False):
            if count > 1 and step != size:
                raise _refusal(view, "expected each block's state to be contiguous")
            size *= count
        if stride < size:
            raise _refusal(view, "its elements overlap")
        fragments.append(Fragment(view.address, size, stride))
    if not page.size <= sum(fragment.size for fragment in fragments) <= page.padded_size:
        raise _refusal(views[0], f"expected {page.size} bytes a block")
    return LayerLayout(fragments, f"state of {page.contents} after {page.tokens}")


def describe(layers: Sequence[LayerLayout]) -> list[str]:
    """Lists the layers' descriptions, and counts repeats: ["32 x bfloat16 N16 H8 C256"]."""
    runs = itertools.groupby(layer.description for layer in layers)
    return [f"{len(list(run))} x {description}" for description, run in runs]


def _with_padding(layout: LayerLayout, view: View, page: Page) -> LayerLayout:
    """Extends a contiguous page over the padding that follows it."""
    (first, *others), size = layout.fragments, page.size + page.used_padding
    if others or first.stride < size:
        raise _refusal(view, f"expected a contiguous page that is padded to {size} bytes")
    whole = Fragment(first.address, size, first.stride)
    return LayerLayout([whole], f"{layout.description} padded to {size}")


def _with_heads_first(view: View) -> View:
    """Turns `[blocks, tokens, heads, channels]` into `[blocks, heads, tokens, channels]`."""
    shape, strides = ((b, h, n, c) for b, n, h, c in (view.shape, view.strides))
    return replace(view, shape=shape, strides=strides)


def _refusal(view: View, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"the KV layout of {view.layer} is not understood: shape {view.shape}, strides "
        f"{view.strides}, {view.dtype}; {reason}. This engine release or attention backend "
        "needs a newer ucm-adapt."
    )


_Axis = tuple[int, int, str]  # The stride in bytes, the length and the name.


def _by_step(axes: Iterable[_Axis]) -> list[_Axis]:
    """Sorts the axes innermost first, and drops those of length 1, whose strides mean nothing."""
    return sorted(axis for axis in axes if axis[1] > 1)


def _overlaps(axes: Sequence[_Axis], element_size: int) -> bool:
    """Whether an axis has a stride smaller than the extent of the axes inside it."""
    extent = element_size
    for step, count, _ in axes:
        if step < extent:
            return True
        extent += step * (count - 1)
    return False
