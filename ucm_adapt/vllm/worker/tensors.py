"""Turns the KV tensors that vLLM registers into the store's memories, one for each cache group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Device, Memory
from ucm_adapt.store.layout import Opaque, describe
from ucm_adapt.vllm.layers.record import LayerGroup
from ucm_adapt.vllm.startup.support import refusal
from ucm_adapt.vllm.transfer import layout
from ucm_adapt.vllm.worker.contents import PageContents


class GroupMemory(NamedTuple):
    """One cache group's memory, and the layout of the layer for each of the memory's parts."""

    memory: Memory
    layers: dict[str, layout.LayerLayout]


class Tensors:
    """Each layer's KV tensors. A layer has one, or a K and a V, or several for a state."""

    def __init__(
        self,
        by_layer: Mapping[str, torch.Tensor | Sequence[torch.Tensor]],
        contents: PageContents | None = None,
    ) -> None:
        """Without `contents`, the memories' layouts are opaque."""
        self._contents = contents
        self._tensors = {name: _as_list(name, kv) for name, kv in by_layer.items()}
        self.device = _one_device(self.flat)
        self._views = {
            name: [_view(name, tensor) for tensor in tensors]
            for name, tensors in self._tensors.items()
        }

    @property
    def flat(self) -> list[torch.Tensor]:
        """The tensors of all the layers."""
        return [tensor for tensors in self._tensors.values() for tensor in tensors]

    def memories(
        self,
        groups: Sequence[LayerGroup],
        blocks: int,
        device: Device,
        chunk_tokens: int = 0,
    ) -> dict[int, GroupMemory]:
        """Returns a memory for each group of which this rank stores layers, by the group's index.

        The memories of different groups can overlap, since vLLM gives a block id to only one group
        at a time.
        """
        stored = {name for group in groups for name in group if group[name].is_prefix_cacheable}
        if missing := stored - self._views.keys():
            raise UnsupportedError(f"vLLM gave no KV tensor for {min(missing)}")
        grouped = {name for group in groups for name in group} & self._views.keys()
        addresses = {self._views[name][0].address for name in grouped}
        for name, views in self._views.items():
            if views[0].address not in addresses:
                raise refusal(f"a model with KV outside its cache groups ({name})")
        return {
            i: self._memory(group, blocks, device, chunk_tokens)
            for i, group in enumerate(groups)
            if not stored.isdisjoint(group)
        }

    def zero(self, layers: Sequence[str], block_ids: Sequence[int]) -> None:
        """Clears blocks. The layers' first axis must be the block id, as it is for a state."""
        index = torch.tensor(block_ids).to(self.device, non_blocking=True)
        for layer in layers:
            for tensor in self._tensors[layer]:
                tensor.index_fill_(0, index, 0)

    def _memory(
        self, group: LayerGroup, blocks: int, device: Device, chunk_tokens: int
    ) -> GroupMemory:
        # A layer that reads another layer's KV is registered with that layer's tensor. The tensor
        # is stored once, under the name of the layer that writes it. A group can list the two
        # layers in either order, but vLLM registers the writing layer first.
        addresses = {name: views[0].address for name, views in self._views.items() if name in group}
        owners = {address: name for name, address in reversed(addresses.items())}
        layers = {
            name: _layout(self._views[name], group[name].page, blocks)
            for name in dict.fromkeys(owners[addresses[listed]] for listed in group)
        }
        parts = [layer.fragments for layer in layers.values()]
        element_size = min(view.element_size for name in layers for view in self._views[name])
        first = next(iter(group.values()))
        memory = Memory(
            parts,
            blocks,
            self._tensors,
            device,
            element_size,
            chunk_blocks=1 if first.is_state else max(chunk_tokens // first.block_tokens, 1),
            block_tokens=first.block_tokens,
            layout=self._describe(group, layers),
        )
        return GroupMemory(memory, layers)

    def _describe(self, group: LayerGroup, layers: Mapping[str, layout.LayerLayout]) -> str:
        """Returns the layout of a block that has these layers' pages."""
        if self._contents is None:
            return ""
        arrays = [
            self._contents.describe(name, layer, self._views[name][0].dtype)
            if group[name].token_shards == 1
            else Opaque(layer.size)  # A rank's tokens are not consecutive.
            for name, layer in layers.items()
        ]
        return describe(arrays, sum(layer.size for layer in layers.values()))


def _one_device(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    device, *others = devices
    if others or device.type == "meta":
        raise UnsupportedError(
            f"the KV cache is on {' and '.join(sorted(map(str, devices)))}, "
            "and ucm-adapt reaches only the memory of the host or of one device"
        )
    return device


def _layout(
    views: Sequence[layout.View], page: layout.Page | layout.StatePage, blocks: int
) -> layout.LayerLayout:
    if isinstance(page, layout.StatePage):
        return layout.state_layout(views, page, blocks)
    if len(views) == 2:
        return layout.paired_layout(views, page, blocks)
    if len(views) != 1:
        raise UnsupportedError(
            f"the KV of {views[0].layer} is {len(views)} tensors, not one or a pair of K and V"
        )
    return layout.layer_layout(views[0], page, blocks)


def _as_list(layer: str, kv: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = list(kv) if isinstance(kv, (list, tuple)) else [kv]
    if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise UnsupportedError(f"the KV of {layer} is a {type(kv).__name__}, not a tensor")
    # On Ascend, MLA without rotary channels has an empty second tensor, which is left out.
    return [tensors[0], *(tensor for tensor in tensors[1:] if tensor.numel())]


def _view(layer: str, tensor: torch.Tensor) -> layout.View:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return layout.View(
        layer, tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype, tensor.element_size()
    )
