"""`ucm-adapt store explain`: says why the namespaces of one directory share no blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from ucm_adapt.namespace.equivalence import normalize_model_config
from ucm_adapt.store import manifests, names
from ucm_adapt.store.manifests import Manifest
from ucm_adapt.tools.store.tree import StoredNamespace, Tree
from ucm_adapt.vllm.namespace.equivalence import normalize as normalize_vllm

_MAX_REASONS = 100
_OTHER_CAUSES = (
    "If a server logs another namespace, it uses another directory. Otherwise look at the "
    "requests: a cache_salt, an adapter or a change in the first chunk prevents a hit."
)
_READS_FORMAT_1 = (
    "A server in format 2 reads format 1's blocks too, if they were there at its start."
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
    format: int = 1
    nearest_format: int | None = None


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
                lines += [*_pair_lines(each, name, _label(each.nearest, each.nearest_model)), ""]
        return lines[:-1]


def explain(tree: Tree, prefixes: Sequence[str]) -> Explanation:
    """Compares each namespace that `prefixes` selects with its nearest.

    With two or more prefixes, the nearest is sought only among the selected namespaces. Otherwise
    it is sought among all. Those in format 2 come first, since today's servers use them.
    """
    chosen = tree.select(prefixes)
    readable, problems = {}, {}
    for stored in chosen if len(chosen) > 1 else tree.namespaces:
        try:
            readable[stored] = stored.manifest()
        except ValueError as problem:
            problems[stored] = str(problem)

    def compare(stored: StoredNamespace) -> Comparison:
        own = Comparison(stored.id, problem=problems.get(stored), format=stored.format.number)
        if own.problem:
            return own
        own = dataclasses.replace(own, model=readable[stored].model)
        for stored_as in names.FORMATS:
            others = [readable[each] for each in readable if each.format == stored_as]
            align = None if stored_as == stored.format else _across_formats
            if match := manifests.nearest(readable[stored], others, align):
                return _with_match(own, match, stored_as)
        return own

    return Explanation([compare(stored) for stored in chosen])


def _with_match(own: Comparison, match: manifests.Match, stored_as: names.Format) -> Comparison:
    return dataclasses.replace(
        own,
        nearest=match.theirs.namespace,
        nearest_model=match.theirs.model,
        nearest_format=stored_as.number,
        differences=[
            {"field": d.field, "value": d.ours, "nearest_value": d.theirs}
            for d in match.differences
        ],
        reasons=match.describe(_MAX_REASONS),
    )


def _across_formats(one: Manifest, other: Manifest) -> tuple[Manifest, Manifest]:
    """Returns the two manifests without the fields that only one of the formats has."""
    configs = [manifest.fields.get("model_config") for manifest in (one, other)]
    # In format 2, an SGLang namespace has --context-length only if its model may read that.
    keeps_length = all(isinstance(config, dict) and "context_len" in config for config in configs)
    return _common_fields(one, keeps_length), _common_fields(other, keeps_length)


def _common_fields(manifest: Manifest, keeps_length: bool) -> Manifest:
    fields = {name: value for name, value in manifest.fields.items() if name != "chunk_tokens"}
    if not str(fields.get("engine")).startswith("sglang "):
        return dataclasses.replace(manifest, fields=dict(normalize_vllm(fields)))
    ignored = () if keeps_length else ("context_len",)
    model_config = normalize_model_config(fields.get("model_config"), *ignored)
    return dataclasses.replace(manifest, fields=fields | {"model_config": model_config})


def _pair_lines(each: Comparison, name: str, other: str) -> list[str]:
    if each.format != each.nearest_format:
        name, other = (
            f"{name}, in format {each.format},",
            f"{other}, in format {each.nearest_format}",
        )
        if not each.reasons:
            return [name, f"has the same KV as {other}.", _READS_FORMAT_1]
    reasons = each.reasons or ["their fields are equal: one was copied, or edited by hand"]
    heading = f"shares no blocks with its nearest, {other}, because"
    return [name, heading, *(f"  {reason}" for reason in reasons)]


def _label(namespace: str, model: str | None) -> str:
    return f"{namespace} ({model})" if model else namespace
