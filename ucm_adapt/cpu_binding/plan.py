"""Which cores a rank gets. Ranks that know the same claims agree without talking to each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ucm_adapt.cpu_binding import cpu_list
from ucm_adapt.cpu_binding.cpu_list import Cpus
from ucm_adapt.cpu_binding.topology import Topology
from ucm_adapt.errors import UcmError


class CannotBind(UcmError):
    """There is no good plan for this process."""


@dataclass(frozen=True)
class Claim:
    """Where a rank belongs: on `cpus` if given, or else on its node, or else anywhere."""

    node: int | None = None
    cpus: Cpus | None = None

    def reach(self, topology: Topology) -> Cpus:
        if self.cpus is not None:
            return self.cpus
        return topology.cpus if self.node is None else topology.nodes.get(self.node, frozenset())


@dataclass(frozen=True)
class Plan:
    engine: Cpus
    store: Cpus
    node: int | None  # of the store's buffers


def make_plan(topology: Topology, claims: Sequence[Claim], rank: int) -> Plan:
    """The plan of `claims[rank]`. Cores are dealt whole, and evenly among those that claim them."""
    reaches = [claim.reach(topology) for claim in claims]
    contested: dict[tuple[int, ...], list[Cpus]] = defaultdict(list)
    for core in topology.cores:
        if own := core & reaches[rank]:
            contested[tuple(r for r, reach in enumerate(reaches) if core & reach)].append(own)

    share: list[Cpus] = []
    for rivals, cores in contested.items():
        turn = rivals.index(rank)
        share += cores[turn * len(cores) // len(rivals) : (turn + 1) * len(cores) // len(rivals)]

    node = claims[rank].node
    if len(share) < 2:
        usable = cpu_list.show(topology.cpus & reaches[rank]) or "none"
        where = "" if node is None else f" on node {node}"
        raise CannotBind(
            f"too few cores: a rank needs 2, and this one would get {len(share)} "
            f"(usable CPUs{where}: {usable}; shares: {len({rank}.union(*contested))})"
        )
    middle = (len(share) + 1) // 2
    return Plan(frozenset().union(*share[:middle]), frozenset().union(*share[middle:]), node)
