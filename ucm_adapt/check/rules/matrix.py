"""Requires the matrix and our code to name the same patch modules, patches, variants and flags."""

from __future__ import annotations

import re

from ucm_adapt.check.projects import PATCHES, Project
from ucm_adapt.check.resolve.names.definitions import Class, Function, Module, Scope
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.rules.patches import declared_target
from ucm_adapt.check.source.files import within
from ucm_adapt.compat.matrix import Engine
from ucm_adapt.errors import MatrixError


def check_matrix(program: Program, project: Project) -> None:
    """Raise MatrixError for a patch without a range, or for a range that names nothing."""
    engine = program.engine
    modules = [m for m in map(program.module, project.sources) if isinstance(m, Module)]
    listed = {
        component.modules[0]: component
        for component in project.components
        if component.patches is not None
    }
    for module in modules:
        if component := listed.get(module.name):
            # The patch registry would refuse the same mismatch when the engine starts.
            if unmatched := sorted(_patches(program, module) ^ set(component.patches or ())):
                raise MatrixError(
                    f"module {component.name}: {unmatched[0]!r} needs both a patch and a range "
                    f"for {engine}"
                )
        elif within(module.name, PATCHES) and _patches(program, module):
            raise MatrixError(
                f"{module.file.path} patches {engine}, but is never applied: "
                f"add [{engine}.modules.{module.name.removeprefix(f'{PATCHES}.')}] to the matrix"
            )
    for name in project.variants:
        if not any(_defines(module, name) for module in modules):
            raise MatrixError(
                f"{engine}.variants.{name}: no function, class or class attribute has this name"
            )


def check_flags(engine: Engine, project: Project) -> None:
    """Raise MatrixError for a flag that the adapter tests and the matrix lacks, or the reverse."""
    call = re.compile(rf'\bflag\(\s*"{engine.name}",\s*"(\w+)"'.encode())
    tested: set[str] = set()
    for component in project.components:
        for file in (project.sources[name] for name in component.modules):
            for name in map(bytes.decode, call.findall(file.data)):
                if name not in engine.flags:
                    raise MatrixError(f"{file.path} tests {name}: add it to [{engine.name}.flags]")
                tested.add(name)
    if unused := sorted(engine.flags.keys() - tested):
        raise MatrixError(f"{engine.name}.flags.{unused[0]}: no code tests this flag")


def _patches(program: Program, module: Module) -> set[str]:
    """Return the names of the module's functions that patch this engine."""
    functions = (d for s in module.statements if s.keyword == "def" for d in module.defined_by(s))
    return {
        function.name
        for function in functions
        if isinstance(function, Function)
        and (declared := declared_target(program, function))
        and within(declared[1].partition(":")[0], program.engine)
    }


def _defines(module: Module, name: str) -> bool:
    """Return whether the module has a function, a class or a class attribute of that name."""
    return name.encode() in module.file.data and any(
        isinstance(definition, Scope) or isinstance(scope, Class)
        for scope, _ in module.walk()
        for definition in scope.lookup(name)
    )
