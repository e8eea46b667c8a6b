"""The state that all rules share: where the walk is, and the findings and uses so far."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from ucm_adapt.check.findings import Finding, Kind, Role, Severity, Use, severity_of
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function
from ucm_adapt.check.resolve.names.search import Search
from ucm_adapt.check.resolve.types.callers import Callers
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.rules.plugins.references import ReferenceGraph, ScopePath
from ucm_adapt.check.rules.plugins.suppressions import Suppressions
from ucm_adapt.check.source.outline import Statement

# Gives a suppression that depends on the whole plugin. It is called after the last module's walk.
LateSuppression = Callable[[], str | None]

_CHARACTERS_PER_STEP = 500  # To search this much of a statement for a word costs one step.


class RuleContext:
    """Collects the findings and the uses of one component. Every rule reports through it.

    Our own code is checked in `strict` mode, where `suppressions` is None and every finding
    counts. For a plugin, a rule can give a suppression, which is a reason why the use will not
    fail at run time. The finding then becomes a note, with the reason in brackets.
    """

    def __init__(
        self,
        inference: Inference,
        search: Search,
        suppressions: Suppressions | None,
        references: ReferenceGraph,
    ) -> None:
        self.inference = inference
        self.program = inference.program
        self.search = search
        self.callers = Callers(inference, search)
        self.strict = suppressions is None
        self.suppressions = suppressions
        self.references = references

        # The results so far. `_pending` has one entry for each finding.
        self.findings: list[Finding] = []
        self._pending: list[tuple[ScopePath, LateSuppression | None]] = []
        self.uses: set[Use] = set()
        self.definitions: dict[str, Definition] = {}
        self.instantiated: set[Class] = set()

        # The position of the walk, which the walker keeps up to date.
        self.statement = Statement("", 0, "", "", "")
        self.scope_path: ScopePath = ()
        self.guard = Guard.NOTHING
        self.names: set[str] = set()  # The current module has used these bare names.
        self.tested_attributes: set[str] = set()  # `hasattr` or `getattr` has tested for these.

    def report(
        self,
        kind: Kind,
        symbol: str,
        detail: str,
        word: str = "",
        suppression: str | None = None,
        late: LateSuppression | None = None,
    ) -> None:
        """Record a finding on the line of the current statement where `word` first occurs."""
        self.program.budget.spend(1 + len(self.statement.text) / _CHARACTERS_PER_STEP)
        line = self.statement.line_of(word)
        finding = Finding(self.statement.path, line, symbol, kind, severity_of(kind), detail)
        suppression = suppression or self.if_guarded(Guard.UNREACHABLE)
        self.findings.append(finding if self.strict else _suppressed(finding, suppression))
        self._pending.append((self.scope_path, late))

    def report_unreadable(self, reason: str) -> None:
        """Record that the current statement could not be checked, which nothing suppresses."""
        path, line, kind = self.statement.path, self.statement.line, Kind.UNREADABLE
        self.findings.append(
            Finding(path, line, self.program.engine, kind, severity_of(kind), reason)
        )
        self._pending.append(((), None))

    def keep_first_findings(self, count: int) -> None:
        """Withdraw every finding after the first `count`."""
        del self.findings[count:], self._pending[count:]

    def final_findings(self) -> Iterator[Finding]:
        """Yield the findings with their late suppressions, once every module has been walked."""
        for finding, (scope_path, late) in zip(self.findings, self._pending, strict=True):
            if self.strict or finding.severity is Severity.NOTE:
                yield finding
            elif self.references.is_unreachable(scope_path):
                yield _suppressed(finding, "only guarded code leads here")
            else:
                yield _suppressed(finding, late() if late else None)

    def use(self, definition: Definition, role: Role, word: str = "") -> None:
        """Add a definition to the contract, if it is the engine's."""
        if self.program.in_engine(definition):
            self.program.budget.spend(len(self.statement.text) / _CHARACTERS_PER_STEP)
            self.definitions[definition.symbol] = definition
            line = self.statement.line_of(word or definition.name)
            self.uses.add(Use(definition.symbol, role, self.statement.path, line))

    def add_reference(self, name: str) -> None:
        """Record that the current scope of a plugin refers to `name`."""
        if not self.strict:
            self.references.add_reference(name, self.scope_path, Guard.UNREACHABLE in self.guard)

    @contextlib.contextmanager
    def guarded(self, guard: Guard) -> Iterator[None]:
        """Add `guard` to the current guards for the duration of the block."""
        outer = self.guard
        self.guard |= guard
        try:
            yield
        finally:
            self.guard = outer

    def if_guarded(self, needed: Guard, attribute: str | None = None) -> str | None:
        """Return a suppression if a `needed` guard is active, or `attribute` was tested for."""
        return "guarded" if self.guard & needed or attribute in self.tested_attributes else None

    def require_parameter(self, target: Function, name: str) -> None:
        """Report an argument that a patch reads or passes by name, if its target lacks it."""
        if name not in target.signature.names:
            detail = f"the patch names `{name}`, but it takes {target.signature}"
            self.report(Kind.PARAMETER_REMOVED, target.symbol, detail, name)

    def check_not_alias(self, method: Function, name: str) -> None:
        """Report an override or a patch of `name` if that is only an alias of `method`.

        After `touch = acquire` in the engine's class, calls of `acquire` bypass our `touch`.
        """
        if name != method.name and (site := next(self.search.calls_of(method.name), None)):
            assert method.parent
            detail = f"it is only an alias of `{method.name}`, which {site.where} calls"
            self.report(Kind.HOOK_GONE, method.parent.symbol_of(name), detail, name)


def _suppressed(finding: Finding, suppression: str | None) -> Finding:
    if suppression is None:
        return finding
    return replace(finding, severity=Severity.NOTE, detail=f"{finding.detail} ({suppression})")
