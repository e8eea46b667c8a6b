"""Evaluates the pattern of a `case`, which reads attributes of its subject and binds names."""

from __future__ import annotations

import libcst as cst

from ucm_adapt.check.resolve.types.evaluator import Evaluator
from ucm_adapt.check.resolve.types.observer import Usage
from ucm_adapt.check.resolve.types.values import CollectionValue, Value, element, item, union


def bind_pattern(frame: Evaluator, pattern: cst.CSTNode, subject: Value) -> Value:
    """Bind the pattern's names, and return the subject's type once the pattern has matched."""
    if isinstance(pattern, cst.MatchClass):
        subject = frame.narrow_to_classes(subject, frame.value(pattern.cls))
        for keyword in pattern.kwds:
            bind_pattern(frame, keyword.pattern, frame.attribute(subject, keyword.key.value))
        for positional in pattern.patterns:
            bind_pattern(frame, positional.value, None)
    elif isinstance(pattern, cst.MatchOr):
        subject = union([bind_pattern(frame, each.pattern, subject) for each in pattern.patterns])
    elif isinstance(pattern, cst.MatchAs):
        if pattern.pattern:
            subject = bind_pattern(frame, pattern.pattern, subject)
        if pattern.name:
            frame.bind(pattern.name, subject)
    elif isinstance(pattern, (cst.MatchList, cst.MatchTuple)):
        for index, each in enumerate(pattern.patterns):
            if isinstance(each, cst.MatchSequenceElement):
                bind_pattern(frame, each.value, item(subject, index))
            elif each.name:
                frame.bind(each.name, CollectionValue(element(subject)))
    elif isinstance(pattern, cst.MatchMapping):
        for entry in pattern.elements:
            bind_pattern(frame, entry.pattern, item(subject))
    elif isinstance(pattern, cst.MatchValue):
        frame.value(pattern.value, Usage.OPERAND)
    return subject
