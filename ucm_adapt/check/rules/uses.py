"""Judges each use of the engine as the evaluator reports it, and keeps the contract."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import libcst as cst

from ucm_adapt.check.findings import Finding, Kind, Role, Severity, Use, severity_of
from ucm_adapt.check.resolve.names.constructors import constructor
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Module, Variable
from ucm_adapt.check.resolve.names.program import Missing, Referent
from ucm_adapt.check.resolve.names.search import Search
from ucm_adapt.check.resolve.names.signatures import (
    Arguments,
    Signature,
    call_mismatches,
    may_be_a_namesake,
)
from ucm_adapt.check.resolve.types import access
from ucm_adapt.check.resolve.types.annotations import described
from ucm_adapt.check.resolve.types.callers import Callers
from ucm_adapt.check.resolve.types.evaluator import Given, Observer, Usage
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.operations import Operation, refusal
from ucm_adapt.check.resolve.types.values import (
    CALLABLE,
    Collection,
    Instance,
    Method,
    Row,
    Table,
    Untyped,
    Value,
    Wrapped,
    is_scalar,
    options,
    origin_of,
)
from ucm_adapt.check.rules.plugins.guards import Guard, for_outcome
from ucm_adapt.check.rules.plugins.references import Place, Traffic
from ucm_adapt.check.rules.plugins.suppressions import Excuses
from ucm_adapt.check.source.outline import Statement

_CHARACTERS_A_STEP = 500  # of a statement in which a word's line is looked for


class Audit(Observer):
    def __init__(
        self, inference: Inference, search: Search, excuses: Excuses | None, traffic: Traffic
    ) -> None:
        """Our own code has no `excuses`: it is held to all that it says."""
        self.inference = inference
        self.program = inference.program
        self.search = search
        self.callers = Callers(inference, search)
        self.strict = excuses is None
        self.traffic = traffic
        self._excuses = excuses
        self.findings: list[Finding] = []
        self._afterthoughts: list[tuple[Place, Callable[[], str | None] | None]] = []
        self.uses: set[Use] = set()
        self.definitions: dict[str, Definition] = {}
        self.names: set[str] = set()
        self.instantiated: set[Class] = set()
        # Where the walk stands.
        self.statement = Statement("", 0, "", "", "")
        self.place: Place = ()
        self.guard = Guard.NOTHING
        self.probed: set[str] = set()

    def report(
        self,
        kind: Kind,
        symbol: str,
        detail: str,
        word: str = "",
        excuse: str | None = None,
        later: Callable[[], str | None] | None = None,
    ) -> None:
        """Record a finding at `word` in the statement.

        An excuse makes a plugin's a note. `later` may give one once every module is walked.
        """
        self.program.budget.spend(1 + len(self.statement.text) / _CHARACTERS_A_STEP)
        line = self.statement.line_of(word)
        finding = Finding(self.statement.path, line, symbol, kind, severity_of(kind), detail)
        excuse = excuse or self.excuse(Guard.GATE)
        self.findings.append(finding if self.strict else _excused(finding, excuse))
        self._afterthoughts.append((self.place, later))

    def unreadable(self, reason: str) -> None:
        where = (self.statement.path, self.statement.line)
        engine, kind = self.program.engine, Kind.UNREADABLE
        self.findings.append(Finding(*where, engine, kind, severity_of(kind), reason))
        self._afterthoughts.append(((), None))

    def conclusions(self) -> Iterator[Finding]:
        """The findings, with the excuses that only the whole plugin shows."""
        for finding, (place, later) in zip(self.findings, self._afterthoughts, strict=True):
            if self.strict or finding.severity is Severity.NOTE:
                yield finding
            elif self.traffic.is_dormant(place):
                yield _excused(finding, "only guarded code leads here")
            else:
                yield _excused(finding, later() if later else None)

    @contextlib.contextmanager
    def guarded(self, guard: Guard) -> Iterator[None]:
        outer = self.guard
        self.guard |= guard
        try:
            yield
        finally:
            self.guard = outer

    def branch(self, test: Value, outcome: bool) -> contextlib.AbstractContextManager[None]:
        return self.guarded(for_outcome(test, outcome))

    def mention(self, name: str) -> None:
        if not self.strict:
            self.traffic.mention(name, self.place, Guard.GATE in self.guard)

    def use(self, definition: Definition, role: Role, word: str = "") -> None:
        if self.program.in_engine(definition):
            self.program.budget.spend(len(self.statement.text) / _CHARACTERS_A_STEP)
            self.definitions[definition.symbol] = definition
            line = self.statement.line_of(word or definition.name)
            self.uses.add(Use(definition.symbol, role, self.statement.path, line))

    def excuse(self, needed: Guard) -> str | None:
        return "guarded" if self.guard & needed else None

    def name(self, name: str) -> None:
        self.names.add(name)
        self.mention(name)

    def attribute(
        self, name: str, lookups: Sequence[tuple[Value, Referent | None]], usage: Usage
    ) -> None:
        self.mention(name)
        if usage is Usage.PROBED:
            self.probed.add(name)
        else:
            self._built_in(name, [owner for owner, _ in lookups])
        # A union in a plugin is often told apart by means that we do not follow.
        elsewhere = any(not isinstance(found, Missing) for _, found in lookups)
        for owner, found in lookups:
            if (
                usage is Usage.STORED
                and isinstance(owner, Instance)
                and (self.strict or len(lookups) == 1)
            ):
                self._assignable(owner, name)
            if isinstance(owner, Untyped) and self.strict:
                detail = f"`{name}` is read from it, and the engine does not annotate it"
                self.report(Kind.UNTYPED, owner.origin, detail, name)
            elif isinstance(found, Missing) and (self.strict or not elsewhere):
                self._absent(owner, name, found, usage)
            elif isinstance(found, Definition) and self.program.in_engine(found):
                roles = {Usage.CALLED: Role.CALLS, Usage.STORED: Role.WRITES}
                self.use(found, roles.get(usage, Role.READS), name)
                if isinstance(owner, (Class, Instance)) and (self.strict or len(lookups) == 1):
                    self._kind_of_member(owner, found, usage)

    def call(self, callees: Sequence[Value], node: cst.Call, given: Given, usage: Usage) -> None:
        arguments = Arguments.of(node)
        before, refused = len(self.findings), 0
        for callee in callees:
            count = len(self.findings)
            self._call(callee, arguments, given, usage)
            refused += len(self.findings) > count
        # A union in a plugin is often told apart by means that we do not follow.
        if refused < len(callees) and not self.strict:
            del self.findings[before:], self._afterthoughts[before:]

    def operation(self, value: Value, operation: Operation) -> None:
        refusals = [refusal(self.program, option, operation) for option in options(value)]
        if not (refusals[0] and all(refusals)):
            return
        (symbol, detail), owner = refusals[0], options(value)[0]
        excuse = self.excuse(Guard.CALL | Guard.ITEM | Guard.ATTRIBUTE)
        later = None
        if (excuses := self._excuses) and isinstance(owner, Instance):
            if symbol.endswith(operation.methods[0]):
                found = (excuses.for_absent(owner, method, True) for method in operation.methods)
                excuse = excuse or next(filter(None, found), None)
            later = functools.partial(
                excuses.for_argument, owner, lambda real: not refusal(self.program, real, operation)
            )
        self.report(Kind.OPERATION_GONE, symbol, detail, excuse=excuse, later=later)

    def variant(self, candidates: Sequence[str], chosen: Sequence[str]) -> None:
        if len(chosen) != 1:
            detail = f"the matrix selects {len(chosen)} of {', '.join(candidates)}, not one"
            self.report(Kind.NO_SINGLE_VARIANT, self.program.engine, detail, "variant")

    def parameter_of(self, target: Function, name: str) -> None:
        """A patch reads or replaces this argument of its target."""
        if name not in target.signature.names:
            detail = f"the patch names `{name}`, but it takes {target.signature}"
            self.report(Kind.PARAMETER_REMOVED, target.symbol, detail, name)

    def same_type(self, function: Function, name: str, given: Value, expected: Value) -> None:
        """What we read from an argument is checked against our annotation, so that has to hold."""
        ours, theirs = options(expected), options(given)
        if all(map(access.shape, (*ours, *theirs))):
            agree = set(map(access.shape, ours)) & set(map(access.shape, theirs))
            differ = None if agree else (access.shape(theirs[0]), access.shape(ours[0]))
        else:
            differ = self._unrelated(theirs, ours)
        if differ:
            detail = f"`{name}` is {differ[0]}, and is annotated here as {differ[1]}"
            self.report(Kind.TYPE_CHANGED, function.symbol, detail, name, "only an annotation")

    def not_bypassed(self, method: Function, name: str) -> None:
        """Overriding or wrapping an alias has no effect on calls by the method's own name."""
        if name != method.name and (site := next(self.search.calls_of(method.name), None)):
            assert method.parent
            detail = f"it is only an alias of `{method.name}`, which {site.where} calls"
            self.report(Kind.HOOK_GONE, method.parent.symbol_of(name), detail, name)

    def _unrelated(
        self, given: Sequence[Value], expected: Sequence[Value]
    ) -> tuple[str, str] | None:
        ours = [o.cls for o in expected if isinstance(o, Instance)]
        theirs = [o.cls for o in given if isinstance(o, Instance)]
        if not (ours and len(theirs) == len(given)):
            return None
        ancestry = self.program.ancestry
        if any(a in ancestry(b) or b in ancestry(a) for a in ours for b in theirs):
            return None
        return f"a {theirs[0].name}", f"a {ours[0].name}"

    def _built_in(self, name: str, owners: Sequence[Value]) -> None:
        origin = origin_of(owners[0])
        if origin and all(origin_of(owner) and access.lacking(owner, name) for owner in owners):
            detail = f"`{name}` is read from what it annotates as {access.lacking(owners[0], name)}"
            excuse = "guarded" if name in self.probed else self.excuse(Guard.ATTRIBUTE)
            self.report(Kind.TYPE_CHANGED, origin, detail, name, excuse)

    def _assignable(self, owner: Instance, name: str) -> None:
        if found := access.read_only(self.program, owner.cls, name):
            member, what = found
            detail = f"it is assigned, but is {what}"
            excuse = self.excuse(Guard.ATTRIBUTE)
            if self._excuses and not excuse:
                excuse = self._excuses.for_read_only(owner.cls, name)
            self.report(Kind.BECAME_READ_ONLY, member.symbol, detail, name, excuse)

    def _absent(self, owner: Value, name: str, missing: Missing, usage: Usage) -> None:
        cls = owner.cls if isinstance(owner, Instance) else owner
        ours = isinstance(cls, Class) and not self.program.in_engine(cls)
        if usage is Usage.PROBED or (usage is Usage.STORED and (ours or not self.strict)):
            return
        excuse = later = None
        if excuses := self._excuses:
            needed = Guard.ITEM if usage is Usage.KEY else Guard.ATTRIBUTE
            excuse = "guarded" if name in self.probed else self.excuse(needed)
            excuse = excuse or excuses.for_absent(owner, name)
            later = functools.partial(
                excuses.for_argument, owner, lambda real: excuses.has(real, name)
            )
        self.report(missing.kind, missing.symbol, missing.detail, name, excuse, later)

    def _kind_of_member(self, owner: Class | Instance, member: Definition, usage: Usage) -> None:
        excuse = "guarded" if member.name in self.probed else self.excuse(Guard.CALL)
        if isinstance(member, Function) and not member.is_property:
            as_value = usage is Usage.OPERAND or (usage is Usage.PASSED and self.strict)
            if as_value and isinstance(owner, Instance):
                detail = "it is read as a value, but is a method"
                self.report(Kind.BECAME_METHOD, member.symbol, detail, member.name, excuse)
        elif usage is Usage.CALLED and isinstance(member, (Function, Variable)):
            held = options(self.inference.member_of(owner, member))
            # A method that returned a class looks no different from a property that holds one.
            suspect = self.strict and isinstance(member, Function) and CALLABLE not in held
            if suspect or not any(map(self._may_be_called, held)):
                detail = "it is called, but is a property or a plain attribute"
                self.report(Kind.BECAME_PROPERTY, member.symbol, detail, member.name, excuse)

    def _may_be_called(self, value: Value) -> bool:
        if isinstance(value, Instance):
            call = self.program.member(value.cls, "__call__")
            return not isinstance(call, Missing) or call.kind is Kind.DYNAMIC
        return not is_scalar(value) and not isinstance(value, (Collection, Table, Row, Module))

    def _call(self, callee: Value, arguments: Arguments, given: Given, usage: Usage) -> None:
        match callee:
            case Class():
                self.instantiated.add(callee)
                self._construction(callee, arguments, given, inherited=False)
            case Instance(cls, via_super=True):
                self._construction(cls, arguments, given, inherited=True)
            case Function() | Method():
                self._invocation(callee, arguments, given, usage)
            case Wrapped(target):
                for keyword in arguments.keywords:
                    self.parameter_of(target, keyword)

    def _record(
        self, function: Function, signature: Signature, arguments: Arguments, given: Given
    ) -> None:
        if not (self.strict or self.program.in_engine(function)):
            names = [p.name for p in signature.positional[: len(arguments.positional)]]
            by_position = zip(names, given.positional, strict=False)
            for name, value in (*by_position, *given.keywords.items()):
                self.traffic.argument(function, name, value)

    def _construction(
        self, cls: Class, arguments: Arguments, given: Given, inherited: bool
    ) -> None:
        if isinstance(initializer := self.program.member(cls, "__init__", inherited), Function):
            self._record(initializer, initializer.bound_signature, arguments, given)
        if self.program.engine_base(cls) and (found := constructor(self.program, cls, inherited)):
            definition, signature = found
            self._arguments(
                definition,
                signature,
                arguments,
                lambda e: e.for_construction(cls, arguments, inherited),
            )
            for keyword in arguments.keywords if isinstance(definition, Class) else ():
                member = self.program.member(cls, keyword)
                if isinstance(member, Variable):
                    self.use(member, Role.WRITES)

    def _invocation(
        self, callee: Function | Method, arguments: Arguments, given: Given, usage: Usage
    ) -> None:
        receiver = None
        if isinstance(callee, Method):
            function, signature = callee.function, callee.function.bound_signature
            receiver = None if callee.is_exact else callee.receiver
        else:
            function, signature = callee, callee.signature
        self._record(function, signature, arguments, given)
        self._arguments(
            function, signature, arguments, lambda e: e.for_call(function, receiver, arguments)
        )
        self._placement(function, signature, given.positional[: len(arguments.positional)])
        if not (function.is_async and self.program.in_engine(function)) or usage is Usage.AWAITED:
            return
        # An asynchronous generator or context manager is called without `await`.
        if not function.is_generator:
            discarded = isinstance(self.statement.node, cst.Expr) or usage is Usage.OPERAND
            excuse = None if discarded else "it may be awaited elsewhere"
            detail = "it is a coroutine function, and the call is not awaited"
            self.report(Kind.BECAME_ASYNC, function.symbol, detail, function.name, excuse)

    def _placement(self, function: Function, signature: Signature, given: Sequence[Value]) -> None:
        """A container that lands on a number or a flag was meant for another parameter."""
        if not self.program.in_engine(function):
            return
        for value, slot in zip(given, signature.positional, strict=False):
            is_container = isinstance(value, (Collection, Table, Row))
            if (
                is_container
                and slot.annotation
                and all(map(is_scalar, options(described(self.program, function, slot.annotation))))
            ):
                detail = f"gets a container in the place of `{slot.name}`: it takes {signature}"
                excuse = self.excuse(Guard.CALL)
                self.report(
                    Kind.PARAMETER_REORDERED, function.symbol, detail, function.name, excuse
                )

    def _arguments(
        self,
        callee: Definition,
        signature: Signature,
        arguments: Arguments,
        find_excuse: Callable[[Excuses], str | None],
    ) -> None:
        if not self.program.in_engine(callee):
            return
        self.use(callee, Role.CALLS)
        mismatches = list(call_mismatches(arguments, signature))
        excuse = self.excuse(Guard.CALL)
        if mismatches and self._excuses and not excuse:
            excuse = find_excuse(self._excuses)
            if may_be_a_namesake(arguments, signature):
                excuse = "the name may be chance"
        for kind, detail in mismatches:
            self.report(kind, callee.symbol, detail, callee.name, excuse)


def _excused(finding: Finding, excuse: str | None) -> Finding:
    if excuse is None:
        return finding
    return replace(finding, severity=Severity.NOTE, detail=f"{finding.detail} ({excuse})")
