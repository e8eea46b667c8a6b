"""Tells new weights from experts that vLLM's load balancing (EPLB) has only moved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from ucm_adapt.keys import digest
from ucm_adapt.model import fingerprint as weights
from ucm_adapt.vllm.worker.weights import fingerprint

if TYPE_CHECKING:
    from vllm.distributed.eplb.eplb_state import EplbModelState, EplbState

# The model (or its draft), the layer, the logical expert, and a digest of its weights.
_Expert = tuple[int, int, int, bytes]


class MovingExperts:
    def __init__(self, balancer: EplbState, models: Sequence[torch.nn.Module]) -> None:
        """A collective call, since any rank's expert can come to lie here."""
        from vllm.distributed.parallel_state import get_ep_group

        group = get_ep_group()
        self._balancer, self._rank = balancer, group.rank_in_group
        self._rest = self._fingerprints_of_the_rest(models)
        own = set(self._local_experts())
        everyones = [own] * group.world_size
        torch.distributed.all_gather_object(everyones, own, group=group.cpu_group)
        self._known: set[_Expert] = set().union(*everyones)

    def explain(self, models: Sequence[torch.nn.Module]) -> bool:
        """Whether the weights are those of the start, but for where the experts lie."""
        is_rest_equal = self._fingerprints_of_the_rest(models) == self._rest
        return is_rest_equal and self._known.issuperset(self._local_experts())

    def _fingerprints_of_the_rest(self, models: Sequence[torch.nn.Module]) -> list[str]:
        moving = {
            expert.data_ptr()
            for state in self._states()
            for layer in state.model.expert_weights
            for experts in layer
            for expert in experts
        }
        return [fingerprint(model, except_at=moving) for model in models]

    def _local_experts(self) -> Iterator[_Expert]:
        state: EplbModelState
        for model, state in enumerate(self._states()):
            placement = state.physical_to_logical_map.tolist()
            for layer, tensors in enumerate(state.model.expert_weights):
                slots = list(zip(*map(weights.samples_of_each, tensors), strict=True))
                logical = placement[layer][self._rank * len(slots) :]
                for expert, samples in zip(logical, slots, strict=False):
                    if expert >= 0:  # or the slot is empty
                        yield model, layer, expert, digest(*samples)

    def _states(self) -> list[EplbModelState]:
        return list(self._balancer.model_states.values())
