"""Tells a change of weights from a move of experts by vLLM's load balancer (EPLB).

EPLB moves experts between ranks. That changes each rank's fingerprint, but none of the model's KV,
so it must not cost the server its namespace.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from ucm_adapt.keys import digest
from ucm_adapt.model import samples
from ucm_adapt.vllm.worker.weights import fingerprint

if TYPE_CHECKING:
    from vllm.distributed.eplb.eplb_state import EplbModelState, EplbState

# The index of the model (a draft is the second), the layer, the logical expert, and a digest of the
# expert's weights.
_Expert = tuple[int, int, int, bytes]


class InitialExperts:
    """Remembers the experts of all ranks, and this rank's other weights, from start-up."""

    def __init__(self, balancer: EplbState, models: Sequence[torch.nn.Module]) -> None:
        """This is a collective call, since any other rank's expert may later move to this rank."""
        from vllm.distributed.parallel_state import get_ep_group

        group = get_ep_group()
        self._balancer, self._rank = balancer, group.rank_in_group
        self._other_weights = self._fingerprints_without_experts(models)
        own = set(self._local_experts())
        by_rank = [own] * group.world_size
        torch.distributed.all_gather_object(by_rank, own, group=group.cpu_group)
        self._known: set[_Expert] = set().union(*by_rank)

    def have_only_moved(self, models: Sequence[torch.nn.Module]) -> bool:
        """Whether the weights are still those of start-up, apart from which rank has an expert."""
        if self._fingerprints_without_experts(models) != self._other_weights:
            return False
        return self._known.issuperset(self._local_experts())

    def _fingerprints_without_experts(self, models: Sequence[torch.nn.Module]) -> list[str]:
        addresses = {
            expert.data_ptr()
            for state in self._states()
            for layer in state.model.expert_weights
            for experts in layer
            for expert in experts
        }
        return [fingerprint(model, except_at=addresses) for model in models]

    def _local_experts(self) -> Iterator[_Expert]:
        state: EplbModelState
        for model, state in enumerate(self._states()):
            placement = state.physical_to_logical_map.tolist()
            for layer, tensors in enumerate(state.model.expert_weights):
                slots = list(zip(*map(samples.of_each_expert, tensors), strict=True))
                logical = placement[layer][self._rank * len(slots) :]
                for expert, sampled in zip(logical, slots, strict=False):
                    if expert >= 0:  # A negative id marks an empty slot.
                        yield model, layer, expert, digest(*sampled)

    def _states(self) -> list[EplbModelState]:
        return list(self._balancer.model_states.values())
