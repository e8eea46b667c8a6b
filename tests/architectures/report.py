"""Writes the sweep's results as the last section of docs/architectures.md."""

import collections
import sys
import textwrap
from importlib import metadata

from tests.architectures import results
from tests.architectures.expected import judged

DOC = results.ROOT / "docs" / "architectures.md"
HEADING = "## Results\n"
_WIDTH = 120


def write(architectures):
    """Replace the page's "Results" section, unless an architecture has failed or has no result."""
    found = results.read(architectures)
    verdicts = {name: judged(name, result) for name, result in found.items()}
    settled = {name for name, verdict in verdicts.items() if verdict.outcome != results.FAILED}
    if unsettled := " ".join(name for name in architectures if name not in settled):
        sys.exit(f"{DOC.name} is as it was, since these failed or were not tried: {unsettled}")
    releases = " and ".join(f"{name} {metadata.version(name)}" for name in ("vLLM", "transformers"))
    introduction = (
        f"{releases} have {len(found)} architectures in common. The lists below omit the suffix "
        "`ForCausalLM`, and write a star for the suffix `ForConditionalGeneration`."
    )
    paragraphs = [
        textwrap.fill(introduction, _WIDTH),
        *_matches(found),
        *_by_reason("Refused by name", results.REFUSED, verdicts),
        *_by_reason("Could not run", results.COULD_NOT_RUN, verdicts),
    ]
    method, heading, _ = DOC.read_text().partition(HEADING)
    DOC.write_text(f"{method}{heading}\n" + "\n\n".join(paragraphs) + "\n")


def _matches(found):
    matched = {name: each for name, each in found.items() if each["outcome"] == results.MATCHED}
    gap = max(gap for each in matched.values() for gap in each["gaps"].values())
    zeroed = min(gap for each in matched.values() for gap in each["zeroed_gaps"].values())
    yield f"### Matched: {len(matched)}"
    yield (
        f"The largest gap after a hit was {gap:.1e}. "
        f"The smallest gap with zeroed KV was {zeroed:.1e}."
    )
    yield textwrap.fill(_listed(matched), _WIDTH)


def _by_reason(title, outcome, verdicts):
    names = collections.defaultdict(list)
    for name, verdict in verdicts.items():
        if verdict.outcome == outcome:
            names[verdict.reason].append(name)
    reasons = sorted(names, key=lambda reason: -len(names[reason]))
    rows = [f"| {reason} | {_listed(names[reason])} |" for reason in reasons]
    yield f"### {title}: {sum(map(len, names.values()))}"
    yield "\n".join(["| Reason | Architectures |", "|---|---|", *rows])


def _listed(names):
    """The names as one line of Markdown, with their common suffixes shortened."""
    short = (name.removesuffix("ForCausalLM") for name in names)
    return ", ".join(name.replace("ForConditionalGeneration", r"\*") for name in short)
