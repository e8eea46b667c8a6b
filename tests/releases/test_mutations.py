"""Breaks each engine symbol that we use, one at a time, and requires a finding that names it.

The newest tested release is mutated in full, and the oldest where our variants differ.
"""

import ast
import functools
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

import pytest

from tests.releases import mutations
from tests.releases.mutations import FUNCTIONS, decorators, edited, node_of, parsed
from tests.releases.published import RUN, checker, fetched, our_code
from ucm_adapt.check import findings_text
from ucm_adapt.check.diff.changes import compare
from ucm_adapt.check.findings import Kind, Role, Severity
from ucm_adapt.check.source.targets import Release

GONE = {Kind.MODULE_GONE, Kind.NAME_GONE, Kind.ATTRIBUTE_GONE, Kind.FIELD_GONE, Kind.HOOK_GONE}
PARAMETERS = {
    Kind.PARAMETER_REMOVED,
    Kind.PARAMETER_RENAMED,
    Kind.PARAMETER_REORDERED,
    Kind.PARAMETER_REQUIRED,
    Kind.OVERRIDE_MISMATCH,
}
WITH_GETATTR = {"nn.Module", "torch.nn.Module", "BaseModel"}
INVOKING = {Role.CALLS, Role.OVERRIDES, Role.WRAPS}


@dataclass(frozen=True)
class Target:
    """An engine symbol to mutate, with its release and our uses of it."""

    release: Release
    symbol: str
    uses: list

    @property
    def node(self):
        return node_of(self.release, self.symbol)

    @property
    def paths(self):
        return {use.path for use in self.uses}

    def has(self, *roles):
        return any(use.role in roles for use in self.uses)

    @property
    def is_property(self):
        is_function = isinstance(self.node, FUNCTIONS)
        return is_function and bool(decorators(self.node) & {"property", "cached_property"})

    @property
    def is_async(self):
        return isinstance(self.node, ast.AsyncFunctionDef)

    @property
    def is_invoked(self):
        return isinstance(self.node, FUNCTIONS) and not self.is_property and self.has(*INVOKING)

    @property
    def has_fallback(self):
        """Whether its module or class has a `__getattr__` that could supply a renamed symbol."""
        module, _, path = self.symbol.partition(":")
        owner, dot, _ = path.rpartition(".")
        if not path or self.has(Role.WRAPS):
            return False
        bases = set(ancestors(self.release, module, owner)) if owner else set()
        if bases & WITH_GETATTR or (owner and ".layers.mamba." in module):
            return True
        return node_of(self.release, f"{module}:{owner}{dot}__getattr__") is not None

    @property
    def is_only_a_keyword(self):
        """Whether it is a field that we use only as a keyword of its class's constructor."""
        return all(
            use.role is Role.WRITES
            and any(
                isinstance(ours, ast.keyword)
                and (ours.arg, ours.lineno) == (last_name(self.symbol), use.line)
                for ours in our_nodes(self.release.engine, use.path)
            )
            for use in self.uses
        )

    @property
    def overrides(self):
        """The definitions of our methods that override the symbol."""
        return [
            ours
            for use in self.uses
            for ours in our_nodes(self.release.engine, use.path)
            if use.role is Role.OVERRIDES
            and isinstance(ours, FUNCTIONS)
            and ours.lineno == use.line
        ]

    def can_lose(self, name):
        """Return whether our code still works if the engine drops the parameter.

        That is so if it is the last parameter of our overrides, has a default there, and we neither
        call nor wrap the method.
        """
        ends = [(ours.args.args[-1].arg, bool(ours.args.defaults)) for ours in self.overrides]
        return set(ends) == {(name, True)} and not self.has(Role.CALLS, Role.WRAPS)

    def edited(self, edit, *arguments):
        return edited(self.release, [self.symbol], lambda node: edit(node, *arguments))


@pytest.fixture(scope="module", params=RUN)
def releases(request):
    tested = RUN[request.param].tested
    return [fetched(request.param, version) for version in dict.fromkeys([tested[-1], tested[0]])]


@pytest.fixture(scope="module")
def targets(releases):
    found = {}
    for release in releases:
        for symbol, uses in contract(release).items():
            found.setdefault(symbol, Target(release, symbol, uses))
    return list(found.values())


def ancestors(release, module, name):
    """Yield the names of a class's bases, and of theirs as far as its module defines them."""
    node = node_of(release, f"{module}:{name}")
    for base in map(ast.unparse, node.bases if isinstance(node, ast.ClassDef) else ()):
        yield base
        if base.isidentifier() and base != name:
            yield from ancestors(release, module, base)


def contract(release):
    report = checker(release).report(hints=False)
    assert not report.findings, findings_text(report)
    uses = defaultdict(list)
    for use in report.uses:
        uses[use.symbol].append(use)
    return uses


def last_name(symbol):
    return re.split("[.:]", symbol)[-1]


@pytest.fixture
def require_reported(pytestconfig):
    """Return a function that requires a finding for each mutant."""

    def require(mutants, kinds, severity=Severity.BROKEN):
        """A mutant is a label, the name that a finding must have, a release, and files to walk."""
        chosen = itertools.islice(mutants, 0, None, pytestconfig.getoption("--one-mutant-in"))
        survivors, count = [], 0
        for label, name, release, paths in chosen:
            count += 1
            findings = checker(release, paths).report(hints=False).findings
            naming = [f for f in findings if name in re.split("[.:]", f.symbol)]
            if not any(f.kind in kinds and f.severity is severity for f in naming):
                survivors.append(f"{label}: {[f.kind.value for f in findings]}")
        print(f"{count - len(survivors)} of {count} mutants reported")
        assert count
        assert not survivors, "\n".join(survivors)

    return require


def mutant(target, release, detail=""):
    return f"{target.symbol} {detail}", last_name(target.symbol), release, target.paths


def our_nodes(engine, path):
    return ast.walk(
        parsed(next(f for f in our_code(engine).sources.values() if f.path == path).text)
    )


def arguments_used(target):
    """Return the target's parameters that our code names, and those that it passes by position."""
    node = target.node
    is_method = "." in target.symbol.partition(":")[2] and "staticmethod" not in decorators(node)
    slots = [argument.arg for argument in node.args.args[is_method:]]
    named, placed = set(), []
    for use in target.uses:
        for ours in our_nodes(target.release.engine, use.path):
            if isinstance(ours, FUNCTIONS):
                if use.role is Role.OVERRIDES and ours.lineno == use.line:
                    named |= {argument.arg for argument in ours.args.args[1:]} & set(slots)
                    placed = max(placed, slots[: len(ours.args.args) - 1], key=len)
                elif use.role is Role.WRAPS and any(
                    d.lineno <= use.line <= d.end_lineno for d in ours.decorator_list
                ):
                    named |= {argument.arg for argument in ours.args.args[1:]} & set(slots)
            elif isinstance(ours, ast.Call) and use.role is Role.CALLS:
                callee = last_name(ast.unparse(ours.func))
                constructs = node.name == "__init__" and f":{callee}." in target.symbol
                if (
                    callee == node.name or constructs
                ) and ours.lineno <= use.line <= ours.end_lineno:
                    named |= {keyword.arg for keyword in ours.keywords} & set(slots)
                    placed = max(placed, slots[: len(ours.args)], key=len)
    return named, placed


def test_every_rename_is_reported(targets, require_reported):
    def renamed_throughout(target):
        """Rename the member in its base classes too, as a real rename would."""
        release, name = mutations.renamed(target.release, target.symbol), last_name(target.symbol)
        module, _, path = target.symbol.partition(":")
        owner = node_of(release, f"{module}:{path.rpartition('.')[0]}") if "." in path else None
        places = {(use.path, use.line) for use in target.uses}
        while owner and owner.bases:
            uses = checker(release, target.paths).report(hints=False).uses
            inherited = [
                u for u in uses if (u.path, u.line) in places and last_name(u.symbol) == name
            ]
            if not inherited:
                break
            release = mutations.renamed(release, inherited[0].symbol)
        return release

    # Special methods such as `__init__` cannot be renamed. Other tests mutate their parameters.
    renamable = [target for target in targets if not last_name(target.symbol).startswith("__")]
    plain = (t for t in renamable if not (t.has_fallback or t.is_only_a_keyword))
    require_reported((mutant(t, renamed_throughout(t)) for t in plain), GONE)
    if fields := [target for target in renamable if target.is_only_a_keyword]:
        # The finding is about the call, so it names the class.
        mutants = (
            (t.symbol, last_name(t.symbol.rpartition(".")[0]), renamed_throughout(t), t.paths)
            for t in fields
        )
        require_reported(mutants, {Kind.PARAMETER_REMOVED})
    if dynamic := [target for target in renamable if target.has_fallback]:
        mutants = (mutant(target, renamed_throughout(target)) for target in dynamic)
        require_reported(mutants, {Kind.DYNAMIC}, Severity.UNDECIDED)


def test_every_new_required_parameter_is_reported(targets, require_reported):
    def is_affected(target):
        return target.has(Role.CALLS) or not all(ours.args.vararg for ours in target.overrides)

    affected = (target for target in targets if target.is_invoked and is_affected(target))
    mutants = (mutant(t, t.edited(mutations.add_required_parameter)) for t in affected)
    require_reported(mutants, PARAMETERS)


def test_every_change_to_a_parameter_that_we_use_is_reported(targets, require_reported):
    def mutants():
        for target in (target for target in targets if target.is_invoked):
            named, placed = arguments_used(target)
            for name in sorted(named):
                yield mutant(target, target.edited(mutations.rename_parameter, name), f"~{name}")
            for name in itertools.filterfalse(target.can_lose, sorted({*named, *placed})):
                yield mutant(target, target.edited(mutations.remove_parameter, name), f"-{name}")
            for pair in itertools.pairwise(placed):
                yield mutant(target, target.edited(mutations.swap_parameters, *pair), f"<>{pair}")

    require_reported(mutants(), PARAMETERS)


def test_every_function_that_becomes_async_is_reported(targets, require_reported):
    affected = (t for t in targets if t.is_invoked and t.node.name != "__init__")
    mutants = (mutant(t, t.edited(mutations.make_async)) for t in affected if not t.is_async)
    require_reported(mutants, {Kind.BECAME_ASYNC})


def test_every_function_that_stops_being_async_is_reported(targets, require_reported):
    affected = (t for t in targets if t.is_invoked and t.is_async)
    mutants = (mutant(t, t.edited(mutations.make_sync)) for t in affected)
    require_reported(mutants, {Kind.BECAME_SYNC})


def test_every_method_that_becomes_a_property_is_reported(targets, require_reported):
    affected = (t for t in targets if t.is_invoked and re.search(r":\w+\.(?!__)", t.symbol))
    mutants = (mutant(t, t.edited(mutations.make_property)) for t in affected)
    require_reported(mutants, {Kind.BECAME_PROPERTY})


def test_every_property_that_becomes_a_method_is_reported(targets, require_reported):
    mutants = (mutant(t, t.edited(mutations.make_method)) for t in targets if t.is_property)
    require_reported(mutants, {Kind.BECAME_METHOD})


def test_every_new_abstract_method_is_reported(targets, require_reported):
    bases = (target for target in targets if target.has(Role.SUBCLASSES))
    mutants = ((t.symbol, "added", t.edited(mutations.add_abstract_method), None) for t in bases)
    require_reported(mutants, {Kind.NEW_ABSTRACT_METHOD})


def reformatted(release, symbols):
    return functools.reduce(mutations.reformatted, modules_of(symbols), release)


def with_optional_keywords(release, symbols):
    return edited(release, invoked(release, symbols), mutations.add_optional_keyword)


def with_optional_positionals(release, symbols):
    return edited(release, invoked(release, symbols), mutations.add_optional_positional)


def invoked(release, symbols):
    return [symbol for symbol, uses in symbols.items() if Target(release, symbol, uses).is_invoked]


def moved(release, symbols):
    plain = [module for module in modules_of(symbols) if not release.sources[module].is_package]
    return functools.reduce(mutations.moved_with_re_export, plain, release)


def modules_of(symbols):
    return sorted({symbol.partition(":")[0] for symbol in symbols})


@pytest.mark.parametrize(
    "harmless", [reformatted, with_optional_keywords, with_optional_positionals, moved]
)
def test_harmless_edits_give_no_finding_and_lose_no_symbol(releases, harmless):
    def places(symbols):
        return {(last_name(s), use.path, use.line) for s in symbols for use in symbols[s]}

    for release in releases:
        before = contract(release)
        changed = harmless(release, before)
        assert changed.sources != release.sources
        assert places(contract(changed)) >= places(before)


def test_diff_ignores_comments_and_formatting(releases):
    for release in releases:
        changed = reformatted(release, contract(release))
        assert compare(checker(release), checker(changed)).changes == ()
