"""Walks a module's statements in order, so that the audit hears of every use of the engine."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container, Iterator

import libcst as cst

from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.findings import Role, Severity
from ucm_adapt.check.limits import TooIntricateError
from ucm_adapt.check.resolve.names.definitions import (
    Class,
    Definition,
    Function,
    Import,
    Module,
    Scope,
    Variable,
)
from ucm_adapt.check.resolve.names.program import Foreign, Missing
from ucm_adapt.check.resolve.types import reachability
from ucm_adapt.check.resolve.types.annotations import described, unquoted
from ucm_adapt.check.resolve.types.evaluator import Evaluator, Known, Usage
from ucm_adapt.check.resolve.types.patterns import bind_pattern
from ucm_adapt.check.resolve.types.values import (
    CALLABLE,
    NONE,
    Claim,
    Collection,
    Fact,
    Instance,
    Row,
    Table,
    Value,
    Wrapped,
    bounded,
    claimed_by,
    either,
    element,
    options,
)
from ucm_adapt.check.rules.patches import check_patch, declared_target
from ucm_adapt.check.rules.plugins import guards
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.rules.plugins.references import Place
from ucm_adapt.check.rules.subclasses import check_override
from ucm_adapt.check.rules.uses import Audit
from ucm_adapt.check.source.files import within
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import dotted, operands

_STEPS_AN_ERROR = 1000  # so that a file that is no Python at all gives few findings
_STEPS_A_CLAUSE = 25
_STEPS_A_BRACKET = 4  # for its parsing
_MERGES_A_STEP = 4
_EXITS = ("return", "raise", "continue", "break")


class Walker:
    def __init__(self, audit: Audit, left_out: Container[str]) -> None:
        """`left_out` names the patches and variants that are not for this release."""
        self._audit = audit
        self._program = audit.program
        self._left_out = left_out
        self._typing_imports: list[Import] = []
        # Those that derive from the engine's, and where the walk stood at each.
        self.classes: dict[Class, tuple[Place, Guard]] = {}
        self.imported: set[str] = set()

    def module(self, module: Module) -> None:
        audit = self._audit
        audit.statement, audit.place = module.statement, (module.name,)
        audit.names.clear()
        self._typing_imports.clear()
        try:
            with self._program.budget.for_one_module():
                self._block(self._evaluator(module), module.body)
                # An import for annotations belongs to the functions that use it,
                # which may be left out.
                for binding in self._typing_imports:
                    if binding.name in audit.names:
                        with self._reading():
                            self._import(binding)
        except SourceError as error:
            audit.unreadable(str(error))

    def _evaluator(self, scope: Scope, known: Known | None = None) -> Evaluator:
        return Evaluator(self._audit.inference, scope, known or {}, self._audit)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except TooIntricateError:
            raise
        except SourceError as error:
            self._program.budget.spend(_STEPS_AN_ERROR)
            self._audit.unreadable(str(error))

    def _block(self, here: Evaluator, body: list[Statement]) -> None:
        guard = Guard.NOTHING
        for clauses in reachability.compounds(body):
            statement = self._audit.statement = clauses[0]
            brackets = sum(map(statement.text.count, "([{"))
            self._program.budget.spend(_STEPS_A_CLAUSE * len(clauses) + _STEPS_A_BRACKET * brackets)
            with self._reading(), self._audit.guarded(guard):
                match statement.keyword:
                    case "def" | "class":
                        self._definition(here, statement)
                    case "import" | "from":
                        self._imports(here, statement)
                    case "if":
                        guard |= self._branches(here, clauses) | guards.implied_after(statement)
                    case "try":
                        guard |= self._attempt(here, clauses)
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
            if not binding.typing_only:
                self._mention_import(binding)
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

    def _mention_import(self, binding: Import) -> None:
        parts = f"{binding.source}.{binding.attribute}".split(".")
        for count in range(2, len(parts) + 1):
            self._audit.mention(".".join(parts[:count]))
        if binding.attribute not in (None, binding.name):  # its uses go by another name
            self._audit.mention(binding.attribute or "")

    def _definition(self, here: Evaluator, statement: Statement) -> None:
        definition = next(iter(here.scope.defined_by(statement)), None)
        if definition is None:
            raise SourceError(f"{statement.path}:{statement.line}: a definition has no name")
        if definition.name in self._left_out:
            return
        audit, guard = self._audit, Guard.NOTHING
        for decorator in statement.decorators:
            audit.statement = decorator
            assert isinstance(decorator.node, cst.BaseExpression)
            here.value(decorator.node, Usage.CALLBACK)
            if plugin := audit.inference.plugin:
                applies = plugin.versions.of_decorator(here.scope, decorator.node)
                guard |= guards.for_outcome(applies, True)
        audit.statement = statement
        here.known.pop(definition.name, None)
        outside = audit.place
        audit.place += (definition.name,)
        try:
            with audit.guarded(guard):
                self._inside(here, definition)
        finally:
            audit.place = outside

    def _inside(self, here: Evaluator, definition: Definition) -> None:
        closure = here.fork().known if isinstance(here.scope, Function) else {}
        if isinstance(definition, Function):
            self._function(here, definition, closure)
        elif isinstance(definition, Class):
            for base in definition.node.bases:
                if isinstance(found := here.value(base.value), Class):
                    self._audit.use(found, Role.SUBCLASSES)
            if self._program.engine_base(definition):
                self.classes[definition] = (self._audit.place, self._audit.guard)
            self._block(self._evaluator(definition, closure), definition.body)

    def _function(self, outer: Evaluator, function: Function, closure: Known) -> None:
        audit, model, wrapped = self._audit, None, None
        if declared := declared_target(self._program, function):
            if not within(declared[1].partition(":")[0], self._program.engine):
                return
            model = check_patch(audit, function, *declared)
            wrapped = model and Wrapped(model)
        elif isinstance(outer.scope, Class) and not function.is_accessory:
            model = check_override(audit, outer.scope, function)
        if model or function.name.startswith("__"):  # the engine, or Python, calls it
            audit.traffic.mention(function.name, (), gated=False)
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
                elif not model:
                    value = claimed_by(value, Claim(function, name))
            here.known[name] = value
            if parameter.default and not audit.strict and self._is_always_given(function, name):
                here.known[reachability.truth_of(name)] = Fact(True)
        if isinstance(params.star_arg, cst.Param):
            each = self._annotation(outer, params.star_arg.annotation, function)
            here.known[params.star_arg.name.value] = Collection(each)
        if params.star_kwarg:
            each = self._annotation(outer, params.star_kwarg.annotation, function)
            here.known[params.star_kwarg.name.value] = Table(None, each)

    def _is_always_given(self, function: Function, name: str) -> bool:
        """Whether the base requires an object there, so that the default is for older engines."""
        if not isinstance(cls := function.parent, Class):
            return False
        base = self._program.member(cls, function.name, inherited=True)
        if not (isinstance(base, Function) and self._program.in_engine(base)):
            return False
        theirs = base.signature.get(name)
        if not (theirs and theirs.required and theirs.annotation):
            return False
        may_be_none = re.search("None|Optional", cst.Module([]).code_for_node(theirs.annotation))
        return not may_be_none and isinstance(
            described(self._program, base, theirs.annotation), Instance
        )

    def _annotation(self, here: Evaluator, node: cst.Annotation | None, scope: Scope) -> Value:
        if node is None:
            return None
        with self._audit.guarded(Guard.EVERYTHING):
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

    def _branches(self, here: Evaluator, clauses: list[Statement]) -> Guard:
        """Returns the guard for what follows, which is as good as an `else` if a branch leaves."""
        guard = after = Guard.NOTHING
        outcomes: list[Known] = []
        untaken: list[Known] = []
        is_decided = False  # an earlier test is sure to hold
        for clause in clauses:
            self._audit.statement = clause
            branch, test = here.fork(), None
            if isinstance(clause.node, cst.If):
                with self._audit.guarded(guard):
                    test = here.test(clause.node.test)
                branch = here.fork(here.narrowed(clause.node.test, True))
                here.known |= here.narrowed(clause.node.test, False)
                guard |= guards.implied_by(clause)
            with self._audit.guarded(guard | guards.for_outcome(test, True)):
                self._block(branch, clause.body)
            if not _leaves(clause):
                (untaken if is_decided or test == Fact(False) else outcomes).append(branch.known)
            elif clause is clauses[0] and (
                test == Fact(True) or clause.body[-1].keyword != "raise"
            ):
                after = guards.for_outcome(test, False)
            guard |= guards.for_outcome(test, False)
            is_decided |= test == Fact(True)
        if clauses[-1].keyword != "else":
            (untaken if is_decided else outcomes).append(here.known)
        _merge(here, outcomes or untaken)
        # What only another release's branch fills is empty because of the release.
        for key, value in here.known.items() if untaken else ():
            is_empty = value == NONE and key.endswith(reachability.truth_of(""))
            if is_empty and any(key not in known for known in untaken):
                here.known[key] = Fact(False)
        return after

    def _attempt(self, here: Evaluator, clauses: list[Statement]) -> Guard:
        """Returns the guard for what follows, which does not run if a failure makes it leave."""
        handlers = [clause for clause in clauses if clause.keyword == "except"]
        guard = guards.survived_by(handlers)
        before = len(self._audit.findings)
        with self._audit.guarded(guard):
            self._block(here, clauses[0].body)
        notes = [f for f in self._audit.findings[before:] if f.severity is Severity.NOTE]
        for clause in clauses[1:]:
            branch = here.fork() if clause in handlers else here
            # A fallback does not run where the attempt succeeds, nor `else` where it fails.
            idle = (clause.keyword, bool(notes)) in (("except", False), ("else", True))
            with self._audit.guarded(Guard.EVERYTHING if guard and idle else Guard.NOTHING):
                self._audit.statement = clause
                if isinstance(clause.node, cst.ExceptHandler) and clause.node.type:
                    caught = branch.instances(None, branch.value(clause.node.type))
                    if clause.node.name:
                        branch.bind(clause.node.name.name, caught)
                self._block(branch, clause.body)
        only_imports = all(each.keyword in ("import", "from") for each in clauses[0].body)
        gives_up = only_imports and notes and guard & Guard.IMPORT and all(map(_leaves, handlers))
        return Guard.OTHER_RELEASE if gives_up else Guard.NOTHING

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
            plugin = here.inference.plugin
            applies = plugin.versions.of_case(subject, clause.node.pattern) if plugin else None
            # A case guards its own statements, but what they import may have other users.
            with self._audit.guarded(guards.for_outcome(applies, True) & Guard.EVERYTHING):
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
            iterable = here.value(node.iter, Usage.OPERAND)
            guard = guards.for_outcome(iterable, True)
            here.bind(node.target, here.each(iterable, bool(node.asynchronous)))
        elif isinstance(node, cst.With):
            guard = guards.caught_by(statement)
            for item in node.items:
                entered = here.entered(
                    here.value(item.item, Usage.OPERAND), bool(node.asynchronous)
                )
                if item.asname:
                    here.bind(item.asname.name, entered)
        elif isinstance(node, (cst.Assert, cst.While)):
            test = here.test(node.test)
            if isinstance(node, cst.While):
                guard = guards.for_outcome(test, True)
            elif node.msg:
                here.value(node.msg, Usage.OPERAND)
            here.known |= here.narrowed(node.test, True)
        elif isinstance(node, cst.AugAssign):
            sides = [here.value(side, Usage.OPERAND) for side in (node.target, node.value)]
            here.operate(node.operator, *sides)
            if not isinstance(node.target, cst.Name):
                here.value(node.target, Usage.STORED)
            elif isinstance(sides[0], (Fact, Row)):
                here.bind(node.target, Collection(element(sides[0])))
            else:
                here.known.pop(reachability.truth_of(node.target.value), None)
        else:
            for operand in operands(node):
                here.value(operand, Usage.DELETED if isinstance(node, cst.Del) else Usage.PASSED)
        with self._audit.guarded(guard):
            for clause in clauses:
                self._block(here, clause.body)

    def _assignment(
        self, here: Evaluator, statement: Statement, node: cst.Assign | cst.AnnAssign
    ) -> None:
        if isinstance(node, cst.AnnAssign):
            declared = self._annotation(here, node.annotation, here.scope)
            value = None
            if node.value:
                usage = Usage.CALLBACK if CALLABLE in options(declared) else Usage.PASSED
                value = here.value(node.value, usage)
            here.bind(node.target, reachability.fact_of(value) or declared)
            _note_truth(here, node.target, node.value, value)
        else:
            value = here.value(node.value)
            for target in (each.target for each in node.targets):
                here.bind(target, self._as_declared(here, target, value))
                _note_truth(here, target, node.value, value)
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


def _note_truth(
    here: Evaluator, target: cst.BaseExpression, source: cst.BaseExpression | None, value: Value
) -> None:
    if not (here.inference.plugin and isinstance(target, cst.Name) and source):
        return
    # A variable that is declared to hold None may be filled by anyone, unlike a literal.
    is_literal = not isinstance(source, (cst.Attribute, cst.Call, cst.Subscript))
    is_empty = is_literal and all(option in reachability.EMPTY for option in options(value))
    if truth := here.present(source) or (NONE if is_empty else None):
        here.known[reachability.truth_of(target.value)] = truth


def _leaves(clause: Statement) -> bool:
    return bool(clause.body) and clause.body[-1].keyword in _EXITS


def _merge(here: Evaluator, outcomes: list[Known]) -> None:
    """What is known after one of several branches. A narrowed path has to be so in each."""
    here.program.budget.spend(sum(map(len, outcomes)) / _MERGES_A_STEP)
    merged = dict(outcomes[0]) if outcomes else {}
    for known in outcomes[1:]:
        for key, value in known.items():
            if merged.setdefault(key, value) is not value:
                merged[key] = bounded(either([merged[key], value]))
    here.known = {
        key: value
        for key, value in merged.items()
        if "." not in key or all(key in known for known in outcomes)
    }
