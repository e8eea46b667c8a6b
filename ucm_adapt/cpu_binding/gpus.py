"""The claims of ranks that run on NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Sequence

from ucm_adapt.cpu_binding import cpu_list
from ucm_adapt.cpu_binding.plan import Claim
from ucm_adapt.cpu_binding.topology import Gpu


def visible(gpus: Sequence[Gpu], selection: str | None) -> list[int]:
    """The index in `gpus` of each CUDA ordinal, given the value of `CUDA_VISIBLE_DEVICES`."""
    if selection is None:
        return list(range(len(gpus)))
    found = []
    for entry in map(str.strip, selection.split(",")):
        if entry.isdecimal():
            matches = [int(entry)] if int(entry) < len(gpus) else []
        else:
            matches = [i for i, gpu in enumerate(gpus) if entry and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break  # as CUDA does
        found += matches
    return found


def claims(
    gpus: Sequence[Gpu],
    order: Sequence[int] = (),
    nodes: Sequence[int] | None = None,
    cpus: Sequence[str] | None = None,
) -> list[Claim]:
    """A claim for every GPU, used or not: a rank cannot know which other engines share its host.

    `nodes` and `cpus` are the engine's own binding, for the GPUs with the indices in `order`.
    """
    chosen_nodes = dict(zip(order, nodes or (), strict=False))
    chosen_cpus = dict(zip(order, map(cpu_list.parse, cpus or ()), strict=False))
    # CPUs that the user has dealt out are not shared with the GPUs that got none.
    otherwise: cpu_list.Cpus | None = frozenset() if cpus else None
    return [
        Claim(chosen_nodes.get(index, gpu.node), chosen_cpus.get(index, otherwise))
        for index, gpu in enumerate(gpus)
    ]
