"""Walks a module's definitions and control flow, so that the rules see every use of the engine."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator

import libcst as cst

from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.findings import Role, Severity
from ucm_adapt.check.limits import BudgetExceededError
from ucm_adapt.check.resolve.names.definitions import (
    Class,
    Definition,
    Function,
    Import,
    Module,
    Scope,
)
from ucm_adapt.check.resolve.types import reachability
from ucm_adapt.check.resolve.types.evaluator import Evaluator
from ucm_adapt.check.resolve.types.flags import flag_truth
from ucm_adapt.check.resolve.types.frame import TypeMap
from ucm_adapt.check.resolve.types.observer import Usage
from ucm_adapt.check.resolve.types.patterns import bind_pattern
from ucm_adapt.check.resolve.types.values import ALWAYS_FALSE, ALWAYS_TRUE, NONE, Wrapped
from ucm_adapt.check.rules.imports import check_import
from ucm_adapt.check.rules.patches import check_patch, declared_target
from ucm_adapt.check.rules.plugins import guards
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.rules.plugins.references import ScopePath
from ucm_adapt.check.rules.subclasses import check_override
from ucm_adapt.check.rules.uses import UseChecker
from ucm_adapt.check.rules.walk.parameters import bind_parameters, visit_annotation
from ucm_adapt.check.rules.walk.statements import visit_statement
from ucm_adapt.check.source.files import within
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import dotted_name

_STEPS_PER_ERROR = 1000  # Errors are costly, so that a file that is not Python gives few findings.
_STEPS_PER_CLAUSE = 25
_STEPS_PER_BRACKET = 4  # Brackets take the parser longer than other tokens do.
_EXITS = ("return", "raise", "continue", "break")


class Walker:
    """Visits each statement of a component once, in source order.

    A loop's body is visited once, and the branches of an `if` or a `match` are joined afterwards.
    `skipped` names the patches and variants whose range does not include this release.
    """

    def __init__(self, context: UseChecker, skipped: Container[str]) -> None:
        self._context = context
        self._program = context.program
        self._skipped = skipped
        self._typing_imports: list[Import] = []
        # The subclasses of engine classes, each with the position and guards of its definition.
        self.classes: dict[Class, tuple[ScopePath, Guard]] = {}
        self.imported: set[str] = set()

    def module(self, module: Module) -> None:
        """Walk one module. A part that cannot be read becomes an `undecided` finding."""
        context = self._context
        context.statement, context.scope_path = module.statement, (module.name,)
        context.names.clear()
        self._typing_imports.clear()
        try:
            with self._program.budget.for_one_module():
                self._block(self._new_frame(module), module.body)
                # An import under TYPE_CHECKING is checked last, and only if it was used,
                # because it may serve only a variant that was skipped.
                for binding in self._typing_imports:
                    if binding.name in context.names:
                        with self._reporting_errors():
                            self._import(binding)
        except SourceError as error:
            context.report_unreadable(str(error))

    def _new_frame(self, scope: Scope, known: TypeMap | None = None) -> Evaluator:
        return Evaluator(self._context.inference, scope, known or {}, self._context)

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Report an unreadable statement and go on. Only an exceeded budget ends the module."""
        try:
            yield
        except BudgetExceededError:
            raise
        except SourceError as error:
            self._program.budget.spend(_STEPS_PER_ERROR)
            self._context.report_unreadable(str(error))

    def _block(self, frame: Evaluator, body: list[Statement]) -> None:
        guard = Guard.NOTHING  # An early return guards the rest of the block.
        for clauses in reachability.group_clauses(body):
            statement = self._context.statement = clauses[0]
            brackets = sum(map(statement.text.count, "([{"))
            steps = _STEPS_PER_CLAUSE * len(clauses) + _STEPS_PER_BRACKET * brackets
            self._program.budget.spend(steps)
            with self._reporting_errors(), self._context.guarded(guard):
                match statement.keyword:
                    case "def" | "class":
                        self._definition(frame, statement)
                    case "import" | "from":
                        self._imports(frame, statement)
                    case "if" if (truth := _flag_test(frame, statement)) is not None:
                        if self._if_flag(frame, clauses, truth):
                            return  # The rest of the block is for other releases.
                    case "if":
                        guard |= self._if(frame, clauses) | guards.implied_after(statement)
                    case "try":
                        guard |= self._try(frame, clauses)
                    case "match":
                        self._match(frame, statement)
                    case _:
                        self._other(frame, clauses)

    def _imports(self, frame: Evaluator, statement: Statement) -> None:
        if isinstance(statement.node, cst.Import):
            for alias in statement.node.names:  # `import a.b` binds only `a`, but needs `a.b`.
                name = alias.evaluated_name
                self._import(Import(name, frame.scope, statement, name, None))
        for binding in frame.scope.defined_by(statement):
            assert isinstance(binding, Import)
            frame.known.pop(binding.name, None)
            if binding.typing_only and self._context.strict:
                self._typing_imports.append(binding)
            elif isinstance(statement.node, cst.ImportFrom):
                self._import(binding)

    def _import(self, binding: Import) -> None:
        self.imported |= {binding.source, f"{binding.source}.{binding.attribute}"}
        check_import(self._context, binding)

    def _definition(self, frame: Evaluator, statement: Statement) -> None:
        definition = next(iter(frame.scope.defined_by(statement)), None)
        if definition is None:
            raise SourceError(f"{statement.path}:{statement.line}: a definition has no name")
        if definition.name in self._skipped:
            return
        context, guard = self._context, Guard.NOTHING
        for decorator in statement.decorators:
            context.statement = decorator
            assert isinstance(decorator.node, cst.BaseExpression)
            frame.value(decorator.node, Usage.CALLBACK)
            if plugin := context.inference.plugin:
                applies = plugin.version_tests.of_decorator(frame.scope, decorator.node)
                guard |= guards.for_outcome(applies, True)
        context.statement = statement
        frame.known.pop(definition.name, None)
        outer_path = context.scope_path
        context.scope_path += (definition.name,)
        try:
            with context.guarded(guard):
                self._function_or_class(frame, definition)
        finally:
            context.scope_path = outer_path

    def _function_or_class(self, outer: Evaluator, definition: Definition) -> None:
        closure = outer.fork().known if isinstance(outer.scope, Function) else {}
        if isinstance(definition, Function):
            self._function(outer, definition, closure)
        elif isinstance(definition, Class):
            for base in definition.node.bases:
                if isinstance(found := outer.value(base.value), Class):
                    self._context.use(found, Role.SUBCLASSES)
            if self._program.engine_base(definition):
                self.classes[definition] = (self._context.scope_path, self._context.guard)
            self._block(self._new_frame(definition, closure), definition.body)

    def _function(self, outer: Evaluator, function: Function, closure: TypeMap) -> None:
        context = self._context
        original = None  # This is the engine function that `function` wraps or overrides.
        if patch := declared_target(self._program, function):
            decorator, target = patch
            if not within(target.partition(":")[0], self._program.engine):
                return
            original = check_patch(context, function, decorator, target)
        elif isinstance(outer.scope, Class) and not function.is_overload_or_accessor:
            original = check_override(context, outer.scope, function)
        if original or function.name.startswith("__"):
            # The engine or Python itself calls the function, so it is always reachable.
            context.references.add_reference(function.name, (), guarded=False)
        context.statement = function.statement
        frame = self._new_frame(function, closure)
        bind_parameters(context, outer, frame, function, original)
        if patch and function.signature.names:
            frame.known[function.signature.names[0]] = Wrapped(original) if original else None
        visit_annotation(context, outer, function.node.returns, function)
        tested_outside = set(context.tested_attributes)
        self._block(frame, function.body)
        context.tested_attributes = tested_outside

    def _if_flag(self, frame: Evaluator, clauses: list[Statement], truth: bool) -> bool:
        """Walk only the part of an `if` that a flag selects. Return whether it exits the block."""
        selected = clauses[:1] if truth else clauses[1:]
        if not selected:
            return False
        if truth or selected[0].keyword == "else":
            self._block(frame, selected[0].body)
            return _exits(selected[0])
        if (next_truth := _flag_test(frame, selected[0])) is not None:
            return self._if_flag(frame, selected, next_truth)
        self._if(frame, selected)
        return False

    def _if(self, frame: Evaluator, clauses: list[Statement]) -> Guard:
        """Walk an `if` with its `elif` and `else`, and return the guard for the code after it.

        If the first branch leaves the block, the code after the `if` is in effect its `else`.
        The exception is a `raise` whose test cannot be decided, as in `if too_old: raise`:
        the code after that is the plugin's normal path, and is checked in full.
        """
        guard = guard_after = Guard.NOTHING
        reachable: list[TypeMap] = []
        unreachable: list[TypeMap] = []
        is_decided = False  # An earlier test always holds on this release.
        for clause in clauses:
            self._context.statement = clause
            branch, test = frame.fork(), None
            if isinstance(clause.node, cst.If):
                with self._context.guarded(guard):
                    test = frame.condition(clause.node.test)
                branch = frame.fork(frame.narrow(clause.node.test, True))
                frame.known |= frame.narrow(clause.node.test, False)
                guard |= guards.implied_by(clause)
            with self._context.guarded(guard | guards.for_outcome(test, True)):
                self._block(branch, clause.body)
            if not _exits(clause):
                never_runs = is_decided or test == ALWAYS_FALSE
                (unreachable if never_runs else reachable).append(branch.known)
            elif clause is clauses[0] and (
                test == ALWAYS_TRUE or clause.body[-1].keyword != "raise"
            ):
                guard_after = guards.for_outcome(test, False)
            guard |= guards.for_outcome(test, False)
            is_decided |= test == ALWAYS_TRUE
        if clauses[-1].keyword != "else":
            (unreachable if is_decided else reachable).append(frame.known)
        frame.join(reachable or unreachable)
        if unreachable:
            _mark_never_filled(frame, unreachable)
        return guard_after

    def _try(self, frame: Evaluator, clauses: list[Statement]) -> Guard:
        """Walk a `try` with its other clauses, and return the guard for the code after it.

        That code is unreachable if an import fails on this release and every handler returns.
        """
        context = self._context
        handlers = [clause for clause in clauses if clause.keyword == "except"]
        guard = guards.handled_by(handlers)
        earlier_findings = len(context.findings)
        with context.guarded(guard):
            self._block(frame, clauses[0].body)
        fails = any(f.severity is Severity.NOTE for f in context.findings[earlier_findings:])
        for clause in clauses[1:]:
            branch = frame.fork() if clause in handlers else frame
            # A handler does not run if the body succeeds, and `else` does not run if it fails.
            never_runs = clause.keyword == ("else" if fails else "except")
            with context.guarded(Guard.EVERYTHING if guard and never_runs else Guard.NOTHING):
                context.statement = clause
                if isinstance(clause.node, cst.ExceptHandler) and clause.node.type:
                    caught = branch.narrow_to_classes(None, branch.value(clause.node.type))
                    if clause.node.name:
                        branch.bind(clause.node.name.name, caught)
                self._block(branch, clause.body)
        only_imports = all(each.keyword in ("import", "from") for each in clauses[0].body)
        gives_up = only_imports and fails and guard & Guard.IMPORT and all(map(_exits, handlers))
        return Guard.OTHER_RELEASE if gives_up else Guard.NOTHING

    def _match(self, frame: Evaluator, statement: Statement) -> None:
        subject = cst.ensure_type(statement.node, cst.Match).subject
        value, branches = frame.value(subject, Usage.OPERAND), [frame.known]
        for clause in statement.body:
            self._context.statement = clause
            if not isinstance(clause.node, cst.MatchCase):
                raise SourceError(f"{clause.path}:{clause.line}: expected a `case`")
            branch = frame.fork()
            matched = bind_pattern(branch, clause.node.pattern, value)
            if path := dotted_name(subject):
                branch.known[path] = matched
            if clause.node.guard:
                branch.value(clause.node.guard, Usage.OPERAND)
            plugin = frame.inference.plugin
            applies = plugin.version_tests.of_case(subject, clause.node.pattern) if plugin else None
            # A case for another release guards its own statements. It does not make the modules
            # that they import unreachable, because those may have other users.
            with self._context.guarded(guards.for_outcome(applies, True) & Guard.EVERYTHING):
                self._block(branch, clause.body)
            if not _exits(clause):
                branches.append(branch.known)
        frame.join(branches)

    def _other(self, frame: Evaluator, clauses: list[Statement]) -> None:
        """Walk a simple statement, a loop or a `with`."""
        statement = clauses[0]
        guard = visit_statement(self._context, frame, statement)
        is_assignment = isinstance(statement.node, (cst.Assign, cst.AnnAssign))
        if is_assignment and isinstance(frame.scope, Class):
            for member in frame.scope.defined_by(statement):
                if member.name not in self._skipped:
                    check_override(self._context, frame.scope, member)
        with self._context.guarded(guard):
            for clause in clauses:
                self._block(frame, clause.body)


def _flag_test(frame: Evaluator, clause: Statement) -> bool | None:
    """Return the truth of an `if` or an `elif` on this release, if a flag decides it."""
    if not frame.inference.flags or not isinstance(clause.node, cst.If):
        return None
    return flag_truth(frame, clause.node.test)


def _exits(clause: Statement) -> bool:
    """Return whether the clause ends by leaving the enclosing block."""
    return bool(clause.body) and clause.body[-1].keyword in _EXITS


def _mark_never_filled(frame: Evaluator, unreachable: list[TypeMap]) -> None:
    """Make an empty variable always false if only an unreachable branch would have filled it.

    After `old = []` and `if is_older_release: old.append(1)`, `if old:` is a version test too.
    """
    for key, value in frame.known.items():
        is_empty = value == NONE and key.endswith(reachability.truth_key(""))
        if is_empty and any(key not in known for known in unreachable):
            frame.known[key] = ALWAYS_FALSE
