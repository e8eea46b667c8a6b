"""The KV cache that vLLM has registered with one worker, divided into the rank's shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from ucm_adapt.devices import current_stream, open_device
from ucm_adapt.store import Store
from ucm_adapt.vllm.layers.record import LayerGroup
from ucm_adapt.vllm.messages import Load
from ucm_adapt.vllm.transfer.ranks import RankGrid
from ucm_adapt.vllm.transfer.shards import Shard
from ucm_adapt.vllm.worker.contents import PageContents
from ucm_adapt.vllm.worker.hooks import has_hook
from ucm_adapt.vllm.worker.tensors import GroupMemory, Tensors

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class RegisteredKVCache:
    """One rank's KV tensors, the device that copies them, and a `Shard` for each cache group."""

    def __init__(
        self,
        config: VllmConfig,
        groups: Sequence[LayerGroup],
        blocks: int,
        kv_caches: Mapping[str, torch.Tensor],
        store: Store,
        rank: int,
        chunk_tokens: int = 0,
    ) -> None:
        """`groups` has each cache group's layers by name, and `blocks` is the size of the pool.

        `chunk_tokens` is the size of a whole chunk.
        """
        self._config = config
        self._groups = groups
        self._contents = PageContents(config)
        self._tensors = Tensors(kv_caches, self._contents)
        layers = [layer for group in groups for layer in group.values()]
        page_sizes = [layer.page.size for layer in layers if layer.is_prefix_cacheable]
        self.device = open_device(self._tensors.flat, store.config, min(page_sizes, default=0))
        memories = self._tensors.memories(groups, blocks, self.device, chunk_tokens)
        self.layouts = [layer for group in memories.values() for layer in group.layers.values()]
        self.shards = {
            group: self._shard(group, memory, rank, is_shared=store.config.is_shared)
            for group, memory in memories.items()
        }

    def compute_stream(self) -> int:
        """Returns the handle of the stream on which vLLM is launching its kernels."""
        return current_stream(self._tensors.device)

    def layers_in_build_order(self) -> list[str]:
        """Returns the layers as the model built them, which is usually their running order."""
        built = {name: index for index, name in enumerate(self._model_layers())}
        return sorted(self._layer_names(), key=lambda name: built.get(name, len(built)))

    def layer_without_hook(self) -> str | None:
        """Returns a layer that would not wait for a layerwise load, if there is any."""
        layers = self._model_layers()
        return next((name for name in self._layer_names() if not has_hook(layers.get(name))), None)

    def zero_states(self, load: Load) -> None:
        """Clears the state blocks that a layerwise load is about to fill.

        If the load fails, the forward pass still reads them. vLLM does not clear them itself, so
        they can hold bytes of another dtype, which may read as NaN. A NaN could then reach a kernel
        that uses its values as indices, as expert routing does.
        """
        for run in load.runs:
            if any(layer.is_state for layer in self._groups[run.group].values()):
                self._tensors.zero(self.shards[run.group].layers, run.block_ids)

    def _shard(self, group: int, memory: GroupMemory, rank: int, *, is_shared: bool) -> Shard:
        """Each rank has a shard of its own, unless several tensor-parallel ranks have equal KV.

        Those ranks then use the shard of the first of them. Under MLA with 4 tensor-parallel ranks
        and 2 pipeline stages, ranks 0 to 3 use shard 0, and ranks 4 to 7 use shard 4. With 2 KV
        heads in place of MLA, the shards are 0, 2, 4 and 6.
        """
        layers = {name: self._groups[group][name] for name in memory.layers}
        parallel = self._config.parallel_config
        grid = RankGrid(
            parallel.tensor_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        )
        splits_tokens = any(layer.token_shards > 1 for layer in layers.values())
        replicas = self._contents.replicas(layers)
        equal = grid.with_equal_kv(rank, replicas, splits_tokens=splits_tokens)
        is_latent = all(layer.is_replicated for layer in layers.values())
        format_1_index = rank - rank % grid.tensor if is_latent else rank
        # With no storage, a rank can load only what it has saved to its own memory tier.
        writer_index, writers = (equal.index(rank), len(equal)) if is_shared else (0, 1)
        return Shard(memory.memory, tuple(layers), equal[0], writer_index, writers, format_1_index)

    def _layer_names(self) -> list[str]:
        return [name for shard in self.shards.values() for name in shard.layers]

    def _model_layers(self) -> dict[str, object]:
        return dict(self._config.compilation_config.static_forward_context)
