"""Finds the peer's best settings for each kind of storage and each load."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from benchmarks.fleet.contenders import Peer
from benchmarks.fleet.runs import Figures, Run

CHUNK_TOKENS = (256, 512, 1024, 2048, 4096)
# Each of these is tried with the best chunk size.
VARIATIONS = (
    {"threads": 2},
    {"threads": 64},
    {"backpressure": "LOCAL"},
    {"backpressure": "REMOTE"},
)

# Of two runs, the one with the lower cost is better.
Cost = Callable[[Figures], float]


def best_peers(
    measure: Callable[[Sequence[Run]], Mapping[Run, Figures]],
    costs: Mapping[Run, Sequence[Cost]],
) -> dict[Run, list[Peer]]:
    """Returns, for each run in `costs`, the peers that did best by any of its costs.

    A run's own contender is ignored, and its first cost chooses the chunk size.
    """
    tried = {run: [Peer(tokens) for tokens in CHUNK_TOKENS] for run in costs}
    figures: dict[Run, Figures] = {}

    def measure_untried() -> None:
        runs = [run._replace(contender=peer) for run, peers in tried.items() for peer in peers]
        figures.update(measure([run for run in runs if run not in figures]))

    def best(run: Run, cost: Cost) -> Peer:
        return min(tried[run], key=lambda peer: cost(figures[run._replace(contender=peer)]))

    measure_untried()
    for run, (first, *_) in costs.items():
        leader = best(run, first)
        tried[run] += [dataclasses.replace(leader, **changes) for changes in VARIATIONS]
    measure_untried()
    return {run: list({best(run, cost): None for cost in each}) for run, each in costs.items()}
