"""What a `case` pattern reads from its subject, and what it binds."""

from __future__ import annotations

import libcst as cst

from ucm_adapt.check.resolve.types.evaluator import Evaluator, Usage
from ucm_adapt.check.resolve.types.values import Collection, Value, either, element, item


def bind_pattern(here: Evaluator, pattern: cst.CSTNode, subject: Value) -> Value:
    """Returns what is known of the subject once the pattern has matched."""
    if isinstance(pattern, cst.MatchClass):
        subject = here.instances(subject, here.value(pattern.cls))
        for keyword in pattern.kwds:
            bind_pattern(here, keyword.pattern, here.attribute(subject, keyword.key.value))
        for positional in pattern.patterns:
            bind_pattern(here, positional.value, None)
    elif isinstance(pattern, cst.MatchOr):
        subject = either([bind_pattern(here, each.pattern, subject) for each in pattern.patterns])
    elif isinstance(pattern, cst.MatchAs):
        if pattern.pattern:
            subject = bind_pattern(here, pattern.pattern, subject)
        if pattern.name:
            here.bind(pattern.name, subject)
    elif isinstance(pattern, (cst.MatchList, cst.MatchTuple)):
        for index, each in enumerate(pattern.patterns):
            if isinstance(each, cst.MatchSequenceElement):
                bind_pattern(here, each.value, item(subject, index))
            elif each.name:
                here.bind(each.name, Collection(element(subject)))
    elif isinstance(pattern, cst.MatchMapping):
        for entry in pattern.elements:
            bind_pattern(here, entry.pattern, item(subject))
    elif isinstance(pattern, cst.MatchValue):
        here.value(pattern.value, Usage.OPERAND)
    return subject
