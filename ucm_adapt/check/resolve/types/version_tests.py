"""Recognises a plugin's tests of the engine's version, and decides them where it can."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

import libcst as cst
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ucm_adapt.check.resolve.names.definitions import Scope, Variable
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.resolve.types.values import TRUTH_UNKNOWN, StaticCondition
from ucm_adapt.check.source.syntax import dotted_name, literal_value, string_value

# `version` is taken to mean the engine's if one of these words precedes it. So `min_version` is the
# engine's, and `torch_version` is not.
_NEUTRAL_WORDS = {"", "check", "detected", "for", "if", "installed", "max", "min", "on", "only"}
_NEUTRAL_WORDS |= {"require", "requires", "supported", "supports", "unless"}
_COMPARISONS: dict[type[cst.CSTNode], Callable[[Any, Any], bool]] = {
    cst.LessThan: operator.lt,
    cst.LessThanEqual: operator.le,
    cst.GreaterThan: operator.gt,
    cst.GreaterThanEqual: operator.ge,
    cst.Equal: operator.eq,
    cst.NotEqual: operator.ne,
}


class VersionTests:
    """Decides version tests for one release. A test is recognised by the names in it.

    Each `of_` method returns None for an expression that is no version test, and TRUTH_UNKNOWN for
    a version test whose result it cannot work out.
    """

    def __init__(self, program: Program, release: Version) -> None:
        self._program = program
        self._engine = program.engine.lower()
        self._release = Version(release.public)

    def of_call(self, scope: Scope, node: cst.Call) -> StaticCondition | None:
        """Decide a call such as `is_engine_version("1.2")` or `Range(">=1").contains(version)`."""
        callee = node.func
        if not node.args:
            name = (dotted_name(callee) or "").rpartition(".")[2].lstrip("_")
            return (
                TRUTH_UNKNOWN if name.startswith("is_") and self._is_version_name(callee) else None
            )
        if isinstance(callee, cst.Attribute) and self._is_version(node.args[0].value):
            return self._within(scope, callee.value) if callee.attr.value == "contains" else None
        if isinstance(callee, cst.Attribute) and callee.attr.value == "startswith":
            return TRUTH_UNKNOWN if self._is_version(callee.value) else None
        name = (dotted_name(callee) or "").rpartition(".")[2].lower().strip("_")
        if name == "version" or not self._is_version_name(callee):
            return None
        text = self._constant(scope, node.args[0].value) if len(node.args) == 1 else None
        if name in (f"{self._engine}_version_is", f"is_{self._engine}_version") and text:
            return self._includes(f"=={text}" if text[0].isdigit() else text)
        return TRUTH_UNKNOWN

    def of_comparison(self, scope: Scope, node: cst.Comparison) -> StaticCondition | None:
        """Decide a comparison such as `engine_version >= Version("1.2")`."""
        sides = [node.left, *(each.comparator for each in node.comparisons)]
        if not any(map(self._is_version, sides)):
            return None
        sign = type(node.comparisons[0].operator)
        if sign in (cst.Is, cst.IsNot):
            return None
        if len(sides) == 2 and sign is cst.In:
            return self._within(scope, sides[1])
        if len(sides) == 2 and sign in _COMPARISONS and self._is_version(sides[0], explicit=True):
            other = sides[1]
            if isinstance(other, cst.Call) and len(other.args) == 1:
                text = self._constant(scope, other.args[0].value) or ""
                if re.fullmatch(r"\d{1,9}(\.\d{1,9})*", text):
                    return StaticCondition(_COMPARISONS[sign](self._release, Version(text)))
            elif isinstance(other, cst.Tuple):
                numbers = tuple(literal_value(each.value) for each in other.elements)
                is_lower_bound = sign in (cst.GreaterThanEqual, cst.LessThan)
                if is_lower_bound and all(isinstance(number, int) for number in numbers):
                    return StaticCondition(_COMPARISONS[sign](self._release.release, numbers))
        return TRUTH_UNKNOWN

    def of_decorator(self, scope: Scope, node: cst.BaseExpression) -> StaticCondition | None:
        """Decide whether a definition under `@version_range("<0.9")` is meant for this release."""
        if not (isinstance(node, cst.Call) and node.args and self._is_version_name(node.func)):
            return None
        if len(node.args) > 1 or re.search("skip|unless|not|exclude", dotted_name(node.func) or ""):
            return TRUTH_UNKNOWN
        return self._includes(self._constant(scope, node.args[0].value))

    def of_case(self, subject: cst.BaseExpression, pattern: cst.CSTNode) -> StaticCondition | None:
        """Decide one `case` of `match version:`."""
        if not self._is_version(subject):
            return None
        if isinstance(pattern, cst.MatchValue):
            return self._includes(f"=={string_value(pattern.value)}")
        return TRUTH_UNKNOWN

    def _within(self, scope: Scope, specifiers: cst.BaseExpression) -> StaticCondition:
        if isinstance(specifiers, cst.Call) and len(specifiers.args) == 1:
            return self._includes(self._constant(scope, specifiers.args[0].value))
        return TRUTH_UNKNOWN

    def _includes(self, specifiers: str | None) -> StaticCondition:
        try:
            return StaticCondition(
                SpecifierSet(specifiers or "?").contains(self._release, prereleases=True)
            )
        except ValueError:
            return TRUTH_UNKNOWN

    def _constant(self, scope: Scope, node: cst.BaseExpression) -> str | None:
        found = self._program.resolve_expression(scope, node)
        return string_value(found.value if isinstance(found, Variable) and found.value else node)

    def _is_version(self, node: cst.BaseExpression, explicit: bool = False) -> bool:
        """Return whether the expression gives the engine's version.

        With `explicit`, it must name the engine: `vllm_version` counts, and `version` does not.
        """
        if isinstance(node, cst.BooleanOperation):
            return self._is_version(node.left, explicit)
        if isinstance(node, cst.Subscript):
            return not explicit and self._is_version(node.value)
        if isinstance(node, cst.Call) and node.args:
            argument = node.args[0].value
            if isinstance(argument, cst.SimpleString) and argument.raw_value == self._engine:
                return "version" in (dotted_name(node.func) or "")
            parses = re.search(r"(?i)version|parse|tuple", dotted_name(node.func) or "")
            return bool(parses) and self._is_version(argument, explicit)
        named = node.func if isinstance(node, cst.Call) else node
        return self._is_version_name(named) and not (
            explicit and self._engine not in (dotted_name(named) or "").lower()
        )

    def _is_version_name(self, node: cst.BaseExpression) -> bool:
        """Recognise a name such as `version`, `engine.__version__` or `is_engine_version`."""
        path = (dotted_name(node) or "").lower()
        if "version" not in path:
            return False
        *owners, name = path.split(".")
        words = name.strip("_").split("_")
        if "version" not in words:
            return False
        before = ["", *words][words.index("version")]
        if self._engine in words or owners[:1] == [self._engine]:
            return True
        return before in _NEUTRAL_WORDS and (not owners or (bool(before) and owners == ["self"]))
