"""Works out which NVIDIA GPU a rank has, and which CPUs each GPU's rank may use."""

from __future__ import annotations

from collections.abc import Sequence

from ucm_adapt.cpu_binding import cpu_list
from ucm_adapt.cpu_binding.plan import Claim
from ucm_adapt.cpu_binding.topology import Gpu


def visible(gpus: Sequence[Gpu], selection: str | None) -> list[int]:
    """Returns the index in `gpus` of each CUDA device, given the value of `CUDA_VISIBLE_DEVICES`.

    With "6,1", the result is [6, 1]: `cuda:0` is `gpus[6]`. An entry can also be a UUID's prefix.
    """
    if selection is None:
        return list(range(len(gpus)))
    found = []
    for entry in map(str.strip, selection.split(",")):
        if entry.isdecimal():
            matches = [int(entry)] if int(entry) < len(gpus) else []
        else:
            matches = [i for i, gpu in enumerate(gpus) if entry and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break  # CUDA too ignores an invalid entry and all that follow it.
        found += matches
    return found


def claims(
    gpus: Sequence[Gpu],
    order: Sequence[int] = (),
    nodes: Sequence[int] | None = None,
    cpus: Sequence[str] | None = None,
) -> list[Claim]:
    """Returns a claim for every GPU, even an unused one: other engines may share the host.

    `nodes` and `cpus` are the NUMA nodes and CPU lists of the engine's own binding, if it has any.
    Their nth entries are for the GPU whose index is `order[n]`.
    """
    chosen_nodes = dict(zip(order, nodes or (), strict=False))
    chosen_cpus = dict(zip(order, map(cpu_list.parse, cpus or ()), strict=False))
    # If the user has given CPU lists, a GPU without one claims no CPU, and so takes none of theirs.
    default_cpus: cpu_list.Cpus | None = frozenset() if cpus else None
    return [
        Claim(chosen_nodes.get(index, gpu.node), chosen_cpus.get(index, default_cpus))
        for index, gpu in enumerate(gpus)
    ]
