"""`ucm-adapt store explain`: says why the namespaces of one directory share no blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ucm_adapt.store import manifests
from ucm_adapt.tools.store.tree import Tree

_MAX_REASONS = 100
_OTHER_CAUSES = (
    "If a server logs another namespace, it uses another directory. Otherwise look at the "
    "requests: a cache_salt, an adapter or a change in the first block prevents a hit."
)


@dataclass(frozen=True)
class Comparison:
    """How a namespace differs from its nearest: the namespace that is most like it.

    The field names are the keys of the JSON output.
    """

    namespace: str
    model: str | None = None
    nearest: str | None = None
    nearest_model: str | None = None
    differences: list[dict[str, object]] = field(default_factory=list)
    # Why the namespace cannot be compared, such as a damaged manifest.
    problem: str | None = None
    # The differences as sentences, which name the engine's flags rather than the manifest's fields.
    reasons: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    """The result of `store explain`."""

    namespaces: list[Comparison]

    def lines(self) -> list[str]:
        """Returns the text. Two namespaces that are each other's nearest are described once."""
        if not self.namespaces:
            return ["There are no namespaces: no server has started on this directory."]
        lines: list[str] = []
        reported_pairs = set()
        for each in self.namespaces:
            name = _label(each.namespace, each.model)
            if each.problem:
                lines += [f"{name} cannot be compared: {each.problem}.", ""]
            elif each.nearest is None:
                lines += [f"{name} has no other namespace to differ from.", _OTHER_CAUSES, ""]
            elif (each.nearest, each.namespace) not in reported_pairs:
                reported_pairs.add((each.namespace, each.nearest))
                other = _label(each.nearest, each.nearest_model)
                reasons = each.reasons or [
                    "their fields are equal: one was copied, or edited by hand"
                ]
                lines += [name, f"shares no blocks with its nearest, {other}, because"]
                lines += [*(f"  {reason}" for reason in reasons), ""]
        return lines[:-1]


def explain(tree: Tree, prefixes: Sequence[str]) -> Explanation:
    """Compares each namespace that `prefixes` selects with its nearest.

    With two or more prefixes, the nearest is sought only among the selected namespaces. Otherwise
    it is sought among all.
    """
    chosen = tree.select(prefixes)
    readable, problems = {}, {}
    for stored in chosen if len(chosen) > 1 else tree.namespaces:
        try:
            readable[stored.id] = stored.manifest()
        except ValueError as problem:
            problems[stored.id] = str(problem)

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
        theirs, reasons = match.theirs, match.describe(_MAX_REASONS)
        return Comparison(
            namespace, ours.model, theirs.namespace, theirs.model, found, reasons=reasons
        )

    return Explanation([compare(stored.id) for stored in chosen])


def _label(namespace: str, model: str | None) -> str:
    return f"{namespace} ({model})" if model else namespace
