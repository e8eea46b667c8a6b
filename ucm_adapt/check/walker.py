"""Walks a module's statements in order, so that the audit hears of every use of the engine."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator

import libcst as cst

from ucm_adapt.check import guards
from ucm_adapt.check.annotations import described, unquoted
from ucm_adapt.check.audit import Audit
from ucm_adapt.check.definitions import Class, Function, Import, Module, Scope, Variable
from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.evaluator import Evaluator, Known, Usage
from ucm_adapt.check.findings import Kind, Role, Severity
from ucm_adapt.check.guards import Guard
from ucm_adapt.check.outline import Statement
from ucm_adapt.check.patches import check_patch, declared_target
from ucm_adapt.check.patterns import bind_pattern
from ucm_adapt.check.program import Foreign, Missing
from ucm_adapt.check.sources import within
from ucm_adapt.check.subclasses import check_override
from ucm_adapt.check.syntax import dotted, operands
from ucm_adapt.check.values import (
    CALLABLE,
    NONE,
    Collection,
    Instance,
    Table,
    Value,
    Wrapped,
    either,
    element,
    options,
)

_CLAUSES = ("elif", "else", "except", "finally")
_EXITS = ("return", "raise", "continue", "break")


class Walker:
    def __init__(self, audit: Audit, left_out: Container[str]) -> None:
        """`left_out` names the patches and variants that are not for this release."""
        self._audit = audit
        self._program = audit.program
        self._left_out = left_out
        self._typing_imports: list[Import] = []
        self.classes: list[Class] = []  # those that derive from the engine's
        self.imported: set[str] = set()

    def module(self, module: Module) -> None:
        self._audit.statement = module.statement
        self._audit.names.clear()
        self._typing_imports.clear()
        with self._reading():
            self._block(self._evaluator(module), module.body)
        # An import for annotations belongs to the functions that use it, which may be left out.
        for binding in self._typing_imports:
            if binding.name in self._audit.names:
                with self._reading():
                    self._import(binding)

    def _evaluator(self, scope: Scope, known: Known | None = None) -> Evaluator:
        return Evaluator(self._audit.inference, scope, known or {}, self._audit)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except SourceError as error:
            self._audit.report(Kind.UNREADABLE, self._program.engine, str(error))
        except RecursionError:
            self._audit.report(Kind.UNREADABLE, self._program.engine, "it is nested too deeply")

    @contextlib.contextmanager
    def _guarded(self, guard: Guard) -> Iterator[None]:
        outer = self._audit.guard
        self._audit.guard |= guard
        try:
            yield
        finally:
            self._audit.guard = outer

    def _block(self, here: Evaluator, body: list[Statement]) -> None:
        compounds: list[list[Statement]] = []
        for statement in body:
            if statement.keyword in _CLAUSES and compounds:
                compounds[-1].append(statement)
            else:
                compounds.append([statement])
        guard = Guard.NOTHING
        for clauses in compounds:
            statement = self._audit.statement = clauses[0]
            with self._reading(), self._guarded(guard):
                match statement.keyword:
                    case "def" | "class":
                        self._definition(here, statement)
                    case "import" | "from":
                        self._imports(here, statement)
                    case "if":
                        self._branches(here, clauses)
                        guard |= guards.implied_after(statement, self._program.engine)
                    case "try":
                        self._attempt(here, clauses)
                    case "match":
                        self._cases(here, statement)
                    case _:
                        self._plain(here, clauses)

    def _imports(self, here: Evaluator, statement: Statement) -> None:
        if isinstance(statement.node, cst.Import):
            for alias in statement.node.names:  # `import a.b` binds `a`, but needs `a.b`
                name = alias.evaluated_name
                self._import(Import(name, here.scope, statement, name, None))
        for binding in here.scope.defined_by(statement):
            assert isinstance(binding, Import)
            here.known.pop(binding.name, None)
            if binding.typing_only and self._audit.strict:
                self._typing_imports.append(binding)
            elif isinstance(statement.node, cst.ImportFrom):
                self._import(binding)

    def _import(self, binding: Import) -> None:
        self.imported |= {binding.source, f"{binding.source}.{binding.attribute}"}
        if not within(binding.source, self._program.engine):
            return
        audit, word = self._audit, binding.attribute or ""
        audit.statement = binding.statement
        source, found = self._program.module(binding.source), self._program.follow(binding)
        if isinstance(source, Module):
            audit.use(source, Role.NAMES)
        if isinstance(found, Missing):
            excuse = "under TYPE_CHECKING" if binding.typing_only else audit.excuse(Guard.IMPORT)
            symbol = (
                f"{found.symbol}:{word}" if isinstance(source, Missing) and word else found.symbol
            )
            audit.report(found.kind, symbol, found.detail, word, excuse)
        elif not isinstance(found, Foreign):
            audit.use(found, Role.NAMES, word)

    def _definition(self, here: Evaluator, statement: Statement) -> None:
        definition = next(iter(here.scope.defined_by(statement)), None)
        if definition is None:
            raise SourceError(f"{statement.path}:{statement.line}: a definition has no name")
        if definition.name in self._left_out:
            return
        for decorator in statement.decorators:
            self._audit.statement = decorator
            assert isinstance(decorator.node, cst.BaseExpression)
            here.value(decorator.node, Usage.CALLBACK)
        self._audit.statement = statement
        here.known.pop(definition.name, None)
        closure = dict(here.known) if isinstance(here.scope, Function) else {}
        if isinstance(definition, Function):
            self._function(here, definition, closure)
        elif isinstance(definition, Class):
            for base in definition.node.bases:
                if isinstance(found := here.value(base.value), Class):
                    self._audit.use(found, Role.SUBCLASSES)
            if self._program.engine_base(definition):
                self.classes.append(definition)
            self._block(self._evaluator(definition, closure), statement.body)

    def _function(self, outer: Evaluator, function: Function, closure: Known) -> None:
        audit, model, wrapped = self._audit, None, None
        if declared := declared_target(self._program, function):
            if not within(declared[1].partition(":")[0], self._program.engine):
                return
            model = check_patch(audit, function, *declared)
            wrapped = model and Wrapped(model)
        elif isinstance(outer.scope, Class) and not function.is_accessory:
            model = check_override(audit, outer.scope, function)
        audit.statement = function.statement
        here = self._evaluator(function, closure)
        self._parameters(outer, here, function, model)
        if declared and function.signature.names:
            here.known[function.signature.names[0]] = wrapped
        self._annotation(outer, function.node.returns, function)
        probed = set(audit.probed)
        self._block(here, function.body)
        audit.probed = probed

    def _parameters(
        self, outer: Evaluator, here: Evaluator, function: Function, model: Function | None
    ) -> None:
        """`model` is the engine function that this one overrides or wraps."""
        params, audit = function.node.params, self._audit
        receiver = function.signature.names[:1] if function.has_receiver else []
        for parameter in (*params.posonly_params, *params.params, *params.kwonly_params):
            if parameter.default:
                outer.value(parameter.default)
            name = parameter.name.value
            shared = model if model and model.signature.get(name) and name not in receiver else None
            value = audit.inference.value_of(self._program.resolve(shared or function, name))
            if parameter.annotation:
                given, value = value, self._annotation(outer, parameter.annotation, function)
                if shared:
                    audit.same_type(shared, name, given, value)
            here.known[name] = value
        if isinstance(params.star_arg, cst.Param):
            each = self._annotation(outer, params.star_arg.annotation, function)
            here.known[params.star_arg.name.value] = Collection(each)
        if params.star_kwarg:
            each = self._annotation(outer, params.star_kwarg.annotation, function)
            here.known[params.star_kwarg.name.value] = Table(None, each)

    def _annotation(self, here: Evaluator, node: cst.Annotation | None, scope: Scope) -> Value:
        if node is None:
            return None
        with self._guarded(Guard.EVERYTHING):
            self._mention(here, node.annotation)
        return described(self._program, scope, node.annotation)

    def _mention(self, here: Evaluator, node: cst.BaseExpression | None) -> None:
        """Let the audit see the names in an annotation, the quoted ones too."""
        if isinstance(node, cst.SimpleString):
            self._mention(here, unquoted(node))
        elif node and dotted(node):
            here.value(node, Usage.CALLBACK)
        elif isinstance(node, cst.Subscript) and (dotted(node.value) or "").endswith("Literal"):
            here.value(node)
        elif node:
            for operand in operands(node):
                self._mention(here, operand)

    def _branches(self, here: Evaluator, clauses: list[Statement]) -> None:
        outcomes, guard = [], Guard.NOTHING
        for clause in clauses:
            self._audit.statement = clause
            branch = here.fork()
            if isinstance(clause.node, cst.If):
                with self._guarded(guard):
                    here.value(clause.node.test, Usage.OPERAND)
                branch = here.fork(here.narrowed(clause.node.test, True))
                here.known |= here.narrowed(clause.node.test, False)
                guard |= guards.implied_by(clause, self._program.engine)
            with self._guarded(guard):
                self._block(branch, clause.body)
            if not _leaves(clause):
                outcomes.append(branch.known)
        _merge(here, outcomes if clauses[-1].keyword == "else" else [*outcomes, here.known])

    def _attempt(self, here: Evaluator, clauses: list[Statement]) -> None:
        handlers = [clause for clause in clauses if clause.keyword == "except"]
        guard = guards.survived_by(handlers)
        before = len(self._audit.findings)
        with self._guarded(guard):
            self._block(here, clauses[0].body)
        failed = any(f.severity is Severity.NOTE for f in self._audit.findings[before:])
        for clause in clauses[1:]:
            branch = here.fork() if clause in handlers else here
            # A fallback does not run where the attempt succeeds, nor `else` where it fails.
            idle = (clause.keyword, failed) in (("except", False), ("else", True))
            with self._guarded(Guard.EVERYTHING if guard and idle else Guard.NOTHING):
                self._audit.statement = clause
                if isinstance(clause.node, cst.ExceptHandler) and clause.node.type:
                    caught = branch.instances(None, branch.value(clause.node.type))
                    if clause.node.name:
                        branch.bind(clause.node.name.name, caught)
                self._block(branch, clause.body)

    def _cases(self, here: Evaluator, statement: Statement) -> None:
        subject = cst.ensure_type(statement.node, cst.Match).subject
        value, outcomes = here.value(subject, Usage.OPERAND), [here.known]
        for clause in statement.body:
            self._audit.statement = clause
            if not isinstance(clause.node, cst.MatchCase):
                raise SourceError(f"{clause.path}:{clause.line}: expected a `case`")
            branch = here.fork()
            matched = bind_pattern(branch, clause.node.pattern, value)
            if path := dotted(subject):
                branch.known[path] = matched
            if clause.node.guard:
                branch.value(clause.node.guard, Usage.OPERAND)
            self._block(branch, clause.body)
            if not _leaves(clause):
                outcomes.append(branch.known)
        _merge(here, outcomes)

    def _plain(self, here: Evaluator, clauses: list[Statement]) -> None:
        statement, guard = clauses[0], Guard.NOTHING
        node = statement.node
        if isinstance(node, (cst.Assign, cst.AnnAssign)):
            self._assignment(here, statement, node)
        elif isinstance(node, cst.For):
            here.bind(node.target, element(here.value(node.iter, Usage.OPERAND)))
        elif isinstance(node, cst.With):
            guard = guards.caught_by(statement)
            for item in node.items:
                manager = here.value(item.item, Usage.OPERAND)
                if item.asname:
                    here.bind(item.asname.name, here.special(manager, "__enter__") or manager)
        elif isinstance(node, (cst.Assert, cst.While)):
            for operand in operands(node):
                here.value(operand, Usage.OPERAND)
            here.known |= here.narrowed(node.test, True)
        else:
            usage = Usage.OPERAND if isinstance(node, cst.AugAssign) else Usage.PASSED
            for operand in operands(node):
                here.value(operand, usage)
            if isinstance(node, cst.AugAssign) and isinstance(node.target, cst.Attribute):
                here.value(node.target, Usage.STORED)
        with self._guarded(guard):
            for clause in clauses:
                self._block(here, clause.body)

    def _assignment(
        self, here: Evaluator, statement: Statement, node: cst.Assign | cst.AnnAssign
    ) -> None:
        if isinstance(node, cst.AnnAssign):
            declared = self._annotation(here, node.annotation, here.scope)
            if node.value:
                here.value(
                    node.value, Usage.CALLBACK if CALLABLE in options(declared) else Usage.PASSED
                )
            here.bind(node.target, declared)
        else:
            value = here.value(node.value)
            for target in (each.target for each in node.targets):
                here.bind(target, self._as_declared(here, target, value))
        if isinstance(here.scope, Class):
            for member in here.scope.defined_by(statement):
                if member.name not in self._left_out:
                    check_override(self._audit, here.scope, member)

    def _as_declared(self, here: Evaluator, target: cst.BaseExpression, value: Value) -> Value:
        """A variable keeps its annotation, unless the new value is an object that says more."""
        if isinstance(target, cst.Name) and not isinstance(value, Instance):
            variable = self._program.resolve(here.scope, target.value)
            if isinstance(variable, Variable) and variable.annotation:
                return either([self._audit.inference.value_of(variable), value or NONE])
        return value


def _leaves(clause: Statement) -> bool:
    return bool(clause.body) and clause.body[-1].keyword in _EXITS


def _merge(here: Evaluator, outcomes: list[Known]) -> None:
    """What is known after one of several branches. A narrowed path has to be so in each."""
    here.known = {
        key: either(known[key] for known in outcomes if key in known)
        for key in dict.fromkeys(key for known in outcomes for key in known)
        if "." not in key or all(key in known for known in outcomes)
    }
