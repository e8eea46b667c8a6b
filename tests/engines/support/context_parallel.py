"""The harness under context parallelism, in which a rank's oracle checks only its own tokens."""

import copy
import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, resolve_kv_cache_block_sizes

from tests.engines.support.harness import Engine
from tests.engines.support.oracle import Model


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A launch's tensor-parallel, DCP and PCP sizes, and its interleave size."""

    tensor: int = 1
    decode: int = 1
    prefill: int = 1
    interleave: int = 1

    @property
    def flags(self):
        return {
            "tensor_parallel_size": self.tensor,
            "decode_context_parallel_size": self.decode,
            "prefill_context_parallel_size": self.prefill,
            "cp_kv_cache_interleave_size": self.interleave,
        }

    def dcp_rank(self, rank):
        """vLLM cuts its DCP groups from the ranks in the order that has the PCP axis innermost."""
        ranks = torch.arange(self.prefill * self.tensor).view(self.prefill, self.tensor)
        groups = ranks.T.reshape(-1, self.decode).sort().values
        return (groups == rank).nonzero()[0, 1].item()


def divided(template, sizes):
    """Returns the template with the parallel sizes, and the block sizes that follow from them."""
    core, config = copy.copy(template.core), copy.copy(template.core.vllm_config)
    config.parallel_config = copy.copy(config.parallel_config)
    vars(config.parallel_config).update(sizes.flags)
    block_size, hash_size = resolve_kv_cache_block_sizes(template.scheduler_kv_config, config)
    core.vllm_config, core.scheduler = config, SimpleNamespace(hash_block_size=hash_size)
    core.request_block_hasher = get_request_block_hasher(hash_size, get_hash_fn_by_name("sha256"))
    return dataclasses.replace(template, core=core, block_size=block_size)


class ModelOfAShare(Model):
    """Where DCP divides a layer, a rank sees a shorter sequence: the tokens dealt to it."""

    def __init__(self, *args, sizes, rank):
        super().__init__(*args)
        self._sizes, self._dcp_rank = sizes, sizes.dcp_rank(rank)

    def _attend(self, layer, work, base):
        _, manager = self._groups[layer]
        if manager.dcp_world_size == 1:
            super()._attend(layer, work, base)
            return
        states = work.sequence.states
        turns = torch.arange(len(states)) // self._sizes.interleave
        is_own = turns % self._sizes.decode == self._dcp_rank
        start, end = (int(is_own[:tokens].sum()) for tokens in (work.start, work.end))
        share = dataclasses.replace(
            work, sequence=SimpleNamespace(states=states[is_own]), start=start, end=end
        )
        if end:
            super()._attend(layer, share, base)
        work.saw_wrong_kv = share.saw_wrong_kv


class ContextParallelEngine(Engine):
    """An `Engine` with the ranks that `sizes` asks for. Its template is `divided` by them."""

    def __init__(self, template, store, sizes, **options):
        changes = {
            "parallel_config.tensor_parallel_size": sizes.tensor,
            "model_config.max_model_len": 1024 * sizes.decode,  # as many blocks as without DCP
        }
        options |= {"ranks": sizes.tensor * sizes.prefill, "changes": changes}
        # The ranks are in one process, and the harness delivers the handshake of each.
        with mock.patch("ucm_adapt.vllm.worker.context_parallel.with_peers", lambda own, _: own):
            super().__init__(template, store, **options)
        groups = template.worker_kv_config.kv_cache_groups
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        for number, rank in enumerate(self.ranks):
            heads = 0 if self.config.model_config.use_mla else number % sizes.tensor
            args = rank.tensors, groups, managers, heads, options.get("use_layerwise")
            rank.model = ModelOfAShare(*args, sizes=sizes, rank=number)
