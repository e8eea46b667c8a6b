"""Requires the matrix and our code to name the same modules, patches and variants."""

from __future__ import annotations

from ucm_adapt.check.projects import PATCHES, Subject
from ucm_adapt.check.resolve.names.definitions import Class, Function, Module, Scope
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.rules.patches import declared_target
from ucm_adapt.check.source.files import within
from ucm_adapt.errors import MatrixError


def match_matrix(program: Program, subject: Subject) -> None:
    engine = program.engine
    modules = [m for m in map(program.module, subject.sources) if isinstance(m, Module)]
    listed = {part.modules[0]: part for part in subject.parts if part.patches is not None}
    for module in modules:
        if part := listed.get(module.name):
            # Activation refuses a patch without a range, and the reverse.
            if unmatched := sorted(_patches(program, module) ^ set(part.patches or ())):
                raise MatrixError(
                    f"module {part.name}: {unmatched[0]!r} needs both a patch and a range "
                    f"for {engine}"
                )
        elif within(module.name, PATCHES) and _patches(program, module):
            raise MatrixError(
                f"{module.file.path} patches {engine}, but is never applied: "
                f"add [{engine}.modules.{module.name.removeprefix(f'{PATCHES}.')}] to the matrix"
            )
    for name in subject.variants:
        if not any(_defines(module, name) for module in modules):
            raise MatrixError(
                f"{engine}.variants.{name}: no function, class or class attribute has this name"
            )


def _patches(program: Program, module: Module) -> set[str]:
    functions = (d for s in module.statements if s.keyword == "def" for d in module.defined_by(s))
    return {
        function.name
        for function in functions
        if isinstance(function, Function)
        and (declared := declared_target(program, function))
        and within(declared[1].partition(":")[0], program.engine)
    }


def _defines(module: Module, name: str) -> bool:
    return name.encode() in module.file.data and any(
        isinstance(definition, Scope) or isinstance(scope, Class)
        for scope, _ in module.walk()
        for definition in scope.lookup(name)
    )
