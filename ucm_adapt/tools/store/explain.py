"""`store explain`: why the namespaces of one directory share no blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ucm_adapt.store import manifests
from ucm_adapt.tools.store.tree import Tree

_MOST_REASONS = 100
_OTHER_CAUSES = (
    "If a server logs another namespace, it uses another directory. Otherwise look at the "
    "requests: a cache_salt, an adapter or a change in the first block prevents a hit."
)


@dataclass(frozen=True)
class Comparison:
    namespace: str
    model: str | None = None
    nearest: str | None = None
    nearest_model: str | None = None
    differences: list[dict[str, object]] = field(default_factory=list)
    problem: str | None = None  # why it cannot be compared
    reasons: list[str] = field(default_factory=list)  # the differences, in the flags' own names


@dataclass(frozen=True)
class Explanation:
    namespaces: list[Comparison]

    def lines(self) -> list[str]:
        if not self.namespaces:
            return ["There are no namespaces: no server has started on this directory."]
        lines: list[str] = []
        told = set()
        for each in self.namespaces:
            name = _named(each.namespace, each.model)
            if each.problem:
                lines += [f"{name} cannot be compared: {each.problem}.", ""]
            elif each.nearest is None:
                lines += [f"{name} has no other namespace to differ from.", _OTHER_CAUSES, ""]
            elif (each.nearest, each.namespace) not in told:
                told.add((each.namespace, each.nearest))
                other = _named(each.nearest, each.nearest_model)
                reasons = each.reasons or [
                    "their fields are equal: one was copied, or edited by hand"
                ]
                lines += [name, f"shares no blocks with its nearest, {other}, because"]
                lines += [*(f"  {reason}" for reason in reasons), ""]
        return lines[:-1]


def explain(tree: Tree, prefixes: Sequence[str]) -> Explanation:
    """Compares each namespace with its nearest. Two or more `prefixes` limit both sides."""
    chosen = tree.select(prefixes)
    readable, problems = {}, {}
    for space in chosen if len(chosen) > 1 else tree.spaces:
        try:
            readable[space.id] = space.manifest()
        except ValueError as problem:
            problems[space.id] = str(problem)

    def compare(namespace: str) -> Comparison:
        if namespace in problems:
            return Comparison(namespace, problem=problems[namespace])
        ours = readable[namespace]
        if (match := manifests.nearest(ours, readable.values())) is None:
            return Comparison(namespace, ours.model)
        found = [
            {"field": d.field, "value": d.ours, "nearest_value": d.theirs}
            for d in match.differences
        ]
        theirs, reasons = match.theirs, match.describe(_MOST_REASONS)
        return Comparison(
            namespace, ours.model, theirs.namespace, theirs.model, found, reasons=reasons
        )

    return Explanation([compare(space.id) for space in chosen])


def _named(namespace: str, model: str | None) -> str:
    return f"{namespace} ({model})" if model else namespace
