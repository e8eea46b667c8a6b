"""Checks the Grafana dashboard's queries against a server's page of metrics."""

import json
import re
from pathlib import Path

import promql_parser
from prometheus_client.parser import text_string_to_metric_families

DASHBOARD = json.loads((Path(__file__).parents[1] / "docs" / "grafana.json").read_text())
_ADDED_BY_PROMETHEUS = {"instance"}


def queries():
    """Returns the dashboard's queries in plain PromQL, with Grafana's variables filled in."""
    found = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    for variable in DASHBOARD["templating"]["list"]:
        if parts := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            found.append(f'{parts[1]}{{{parts[2]}=~".+"}}')
    return [re.sub(r"\$\w+", ".*", re.sub(r"\$__\w+", "1m", query)) for query in found]


def unanswered(page):
    """Returns the queried metrics that `page` lacks, or has without a label that a query uses."""
    labels = {
        sample.name: sample.labels.keys() | _ADDED_BY_PROMETHEUS
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    selectors = [each for query in queries() for each in _selectors(promql_parser.parse(query))]
    assert len(selectors) >= len(queries())
    return {
        selector.name
        for selector in selectors
        if not labels.get(selector.name, set()) >= {m.name for m in selector.matchers.matchers}
    }


def _selectors(node):
    if isinstance(node, promql_parser.VectorSelector):
        yield node
    children = [getattr(node, name, None) for name in ("expr", "lhs", "rhs", "vector_selector")]
    for child in filter(None, [*children, *getattr(node, "args", ())]):
        yield from _selectors(child)
