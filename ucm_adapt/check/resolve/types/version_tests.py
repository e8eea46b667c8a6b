"""Recognises a plugin's tests of the engine's version, and decides those that it can."""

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
from ucm_adapt.check.resolve.types.values import Fact
from ucm_adapt.check.source.syntax import dotted, literal, string

# A name that has no other word before `version` is taken to mean the engine's.
_NEUTRAL = {"", "check", "detected", "for", "if", "installed", "max", "min", "on", "only"}
_NEUTRAL |= {"require", "requires", "supported", "supports", "unless"}
_COMPARISONS: dict[type[cst.CSTNode], Callable[[Any, Any], bool]] = {
    cst.LessThan: operator.lt,
    cst.LessThanEqual: operator.le,
    cst.GreaterThan: operator.gt,
    cst.GreaterThanEqual: operator.ge,
    cst.Equal: operator.eq,
    cst.NotEqual: operator.ne,
}


class Versions:
    def __init__(self, program: Program, release: Version) -> None:
        self._program = program
        self._engine = program.engine.lower()
        self._release = Version(release.public)

    def of_call(self, scope: Scope, node: cst.Call) -> Fact | None:
        """For `is_engine_version("1.2")`, `Range(">=1").contains(version)` and the like."""
        callee = node.func
        if not node.args:
            name = (dotted(callee) or "").rpartition(".")[2].lstrip("_")
            return Fact(None) if name.startswith("is_") and self._names_it(callee) else None
        if isinstance(callee, cst.Attribute) and self._is_version(node.args[0].value):
            return self._within(scope, callee.value) if callee.attr.value == "contains" else None
        if isinstance(callee, cst.Attribute) and callee.attr.value == "startswith":
            return Fact(None) if self._is_version(callee.value) else None
        name = (dotted(callee) or "").rpartition(".")[2].lower().strip("_")
        if name == "version" or not self._names_it(callee):
            return None
        text = self._constant(scope, node.args[0].value) if len(node.args) == 1 else None
        if name in (f"{self._engine}_version_is", f"is_{self._engine}_version") and text:
            return self._includes(f"=={text}" if text[0].isdigit() else text)
        return Fact(None)

    def of_comparison(self, scope: Scope, node: cst.Comparison) -> Fact | None:
        sides = [node.left, *(each.comparator for each in node.comparisons)]
        if not any(map(self._is_version, sides)):
            return None
        sign = type(node.comparisons[0].operator)
        if sign in (cst.Is, cst.IsNot):
            return None
        if len(sides) == 2 and sign is cst.In:
            return self._within(scope, sides[1])
        if len(sides) == 2 and sign in _COMPARISONS and self._is_version(sides[0], surely=True):
            other = sides[1]
            if isinstance(other, cst.Call) and len(other.args) == 1:
                text = self._constant(scope, other.args[0].value) or ""
                if re.fullmatch(r"\d{1,9}(\.\d{1,9})*", text):
                    return Fact(_COMPARISONS[sign](self._release, Version(text)))
            elif isinstance(other, cst.Tuple):
                numbers = tuple(literal(each.value) for each in other.elements)
                is_lower_bound = sign in (cst.GreaterThanEqual, cst.LessThan)
                if is_lower_bound and all(isinstance(number, int) for number in numbers):
                    return Fact(_COMPARISONS[sign](self._release.release, numbers))
        return Fact(None)

    def of_decorator(self, scope: Scope, node: cst.BaseExpression) -> Fact | None:
        """Whether what it decorates is for this release, as with `@version_range("<0.9")`."""
        if not (isinstance(node, cst.Call) and node.args and self._names_it(node.func)):
            return None
        if len(node.args) > 1 or re.search("skip|unless|not|exclude", dotted(node.func) or ""):
            return Fact(None)
        return self._includes(self._constant(scope, node.args[0].value))

    def of_case(self, subject: cst.BaseExpression, pattern: cst.CSTNode) -> Fact | None:
        """For a `case` of `match version:`."""
        if not self._is_version(subject):
            return None
        if isinstance(pattern, cst.MatchValue):
            return self._includes(f"=={string(pattern.value)}")
        return Fact(None)

    def _within(self, scope: Scope, specifiers: cst.BaseExpression) -> Fact:
        if isinstance(specifiers, cst.Call) and len(specifiers.args) == 1:
            return self._includes(self._constant(scope, specifiers.args[0].value))
        return Fact(None)

    def _includes(self, specifiers: str | None) -> Fact:
        try:
            return Fact(SpecifierSet(specifiers or "?").contains(self._release, prereleases=True))
        except ValueError:
            return Fact(None)

    def _constant(self, scope: Scope, node: cst.BaseExpression) -> str | None:
        found = self._program.denote(scope, node)
        return string(found.value if isinstance(found, Variable) and found.value else node)

    def _is_version(self, node: cst.BaseExpression, surely: bool = False) -> bool:
        """Whether it is the engine's version. It is `surely` so only if it names the engine."""
        if isinstance(node, cst.BooleanOperation):
            return self._is_version(node.left, surely)
        if isinstance(node, cst.Subscript):
            return not surely and self._is_version(node.value)
        if isinstance(node, cst.Call) and node.args:
            argument = node.args[0].value
            if isinstance(argument, cst.SimpleString) and argument.raw_value == self._engine:
                return "version" in (dotted(node.func) or "")
            parses = re.search(r"(?i)version|parse|tuple", dotted(node.func) or "")
            return bool(parses) and self._is_version(argument, surely)
        named = node.func if isinstance(node, cst.Call) else node
        return self._names_it(named) and not (
            surely and self._engine not in (dotted(named) or "").lower()
        )

    def _names_it(self, node: cst.BaseExpression) -> bool:
        """As `version`, `engine.__version__` and `is_engine_version` do."""
        path = (dotted(node) or "").lower()
        if "version" not in path:
            return False
        *owners, name = path.split(".")
        words = name.strip("_").split("_")
        if "version" not in words:
            return False
        before = ["", *words][words.index("version")]
        if self._engine in words or owners[:1] == [self._engine]:
            return True
        return before in _NEUTRAL and (not owners or (bool(before) and owners == ["self"]))
