"""Decides which cores a rank gets.

Each rank makes its own plan from the same list of claims, so the plans never overlap although the
ranks do not communicate.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ucm_adapt.cpu_binding import cpu_list
from ucm_adapt.cpu_binding.cpu_list import Cpus
from ucm_adapt.cpu_binding.topology import Topology
from ucm_adapt.errors import UcmError


class CannotBind(UcmError):
    """No useful plan exists for this process, so its threads are left where they are."""


@dataclass(frozen=True)
class Claim:
    """Where a rank wants to run: on `cpus` if given, or else on NUMA node `node`, or anywhere."""

    node: int | None = None
    cpus: Cpus | None = None

    def eligible_cpus(self, topology: Topology) -> Cpus:
        """Returns the CPUs that the rank could use if it had the host to itself."""
        if self.cpus is not None:
            return self.cpus
        return topology.cpus if self.node is None else topology.nodes.get(self.node, frozenset())


@dataclass(frozen=True)
class Plan:
    """The CPUs for one rank's engine threads and store threads."""

    engine: Cpus
    store: Cpus
    node: int | None  # The NUMA node for the store's buffers, or None to leave that to the kernel.


def make_plan(topology: Topology, claims: Sequence[Claim], rank: int) -> Plan:
    """Returns the plan of `claims[rank]`.

    Cores are divided evenly among the ranks that claim them, and a core's SMT siblings stay
    together. If four ranks claim a node of 32 cores, the second gets cores 8 to 15: 8 to 11 for its
    engine, and 12 to 15 for its store.
    """
    eligible = [claim.eligible_cpus(topology) for claim in claims]
    # This rank's eligible cores, grouped by the ranks that claim them.
    by_claimants: dict[tuple[int, ...], list[Cpus]] = defaultdict(list)
    for core in topology.cores:
        if own := core & eligible[rank]:
            claimants = tuple(other for other, cpus in enumerate(eligible) if core & cpus)
            by_claimants[claimants].append(own)

    share: list[Cpus] = []
    for claimants, cores in by_claimants.items():
        index, count = claimants.index(rank), len(claimants)
        share += cores[index * len(cores) // count : (index + 1) * len(cores) // count]

    node = claims[rank].node
    if len(share) < 2:
        usable = cpu_list.show(topology.cpus & eligible[rank]) or "none"
        where = "" if node is None else f" on node {node}"
        raise CannotBind(
            f"too few cores: a rank needs 2, and this one would get {len(share)} "
            f"(usable CPUs{where}: {usable}; shares: {len({rank}.union(*by_claimants))})"
        )
    middle = (len(share) + 1) // 2
    return Plan(frozenset().union(*share[:middle]), frozenset().union(*share[middle:]), node)
