"""The entry point of the check, which runs the rules on a project against one release."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

from ucm_adapt.check.errors import SourceError, TargetError
from ucm_adapt.check.findings import Finding, Kind, ModuleReport, Report, Severity, Verdict
from ucm_adapt.check.projects import ADAPTER, Component, Project
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Module
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.resolve.names.search import Search
from ucm_adapt.check.resolve.names.suggestions import suggest_replacements
from ucm_adapt.check.resolve.types.evaluator import evaluate
from ucm_adapt.check.resolve.types.inference import Inference, PluginContext
from ucm_adapt.check.resolve.types.version_tests import VersionTests
from ucm_adapt.check.rules.matrix import check_flags, check_matrix
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.rules.plugins.monkey_patches import find_monkey_patches
from ucm_adapt.check.rules.plugins.references import ReferenceGraph, ScopePath
from ucm_adapt.check.rules.plugins.suppressions import Suppressions
from ucm_adapt.check.rules.subclasses import (
    check_abstract_methods,
    check_constructor,
    is_meant_to_be_abstract,
)
from ucm_adapt.check.rules.uses import UseChecker
from ucm_adapt.check.rules.walk.walker import Walker
from ucm_adapt.check.source.files import within
from ucm_adapt.check.source.targets import Release
from ucm_adapt.compat import matrix

_GONE = {Kind.MODULE_GONE, Kind.NAME_GONE, Kind.ATTRIBUTE_GONE, Kind.FIELD_GONE, Kind.HOOK_GONE}


class _Walk(NamedTuple):
    """The result of walking one component. `classes` is `Walker.classes`."""

    context: UseChecker
    classes: dict[Class, tuple[ScopePath, Guard]]


class Checker:
    """Checks one project against one release. `report` does the work.

    Afterwards, `definitions` and `classes` hold what `diff` needs to compare two releases.
    """

    def __init__(self, engine: matrix.Engine, release: Release, project: Project) -> None:
        self._engine = engine
        self._release = release
        self._project = project
        self.program = Program(engine.name, release.sources, project.sources)
        self._search = Search(self.program, release.sources, project.sources)
        self._suggestions: dict[tuple[Kind, str], tuple[str, ...]] = {}
        self._references = ReferenceGraph()
        self._suppressions = plugin = None
        if not project.strict:
            # A plugin's monkey patches affect all of its modules, so they are found first.
            modules = (
                self._module(name) for component in project.components for name in component.modules
            )
            monkey_patches = find_monkey_patches(Inference(self.program, evaluate, ()), modules)
            self.program.forget_bases(monkey_patches.mixin_sources)
            self._suppressions = Suppressions(
                self.program, self._search, monkey_patches, self._references
            )
            plugin = PluginContext(
                VersionTests(self.program, release.version), self._search.is_set_once
            )
        variants = matrix.selected(project.variants, release.version)
        flags = engine.flag_values(release.version) if project.strict else {}
        self._inference = Inference(self.program, evaluate, variants, plugin, flags)
        # This has the definition of each symbol in the report's contract.
        self.definitions: dict[str, Definition] = {}
        # These are the project's subclasses of engine classes, except those that are only bases.
        self.classes: list[Class] = []

    def report(self, hints: bool = True) -> Report:
        """Walk every component, and give each its verdict.

        With `hints`, a finding about a missing symbol suggests a replacement. That search reads
        every file of the release, so it is optional.
        """
        engine, release, ours = self._engine, self._release, self._project.strict
        if ours:
            with self.program.budget.for_one_module():
                check_matrix(self.program, self._project)
                check_flags(self._engine, self._project)
        walks = {component.name: self._walk(component) for component in self._project.components}
        self._check_concrete_classes([walk for walk in walks.values() if walk])
        modules = [self._module_report(name, walk, hints) for name, walk in walks.items()]
        if not ours:
            modules = [module for module in modules if module.uses or module.findings]
            if not modules:
                raise TargetError(f"the plugin does not use {engine.name}")
        refusal = None
        if ours and engine.is_too_old(release.version):
            refusal = f"it is older than {engine.releases[0]}, the oldest supported release"
        version = str(release.version)
        return Report(
            engine.name, version, release.origin, tuple(modules), refusal, engine.static_only
        )

    def _walk(self, component: Component) -> _Walk | None:
        """Walk a component. Return None if none of its patches applies to this release."""
        skipped = self._project.variants.keys() - self._inference.variants
        if component.patches is not None:
            chosen = matrix.selected(component.patches, self._release.version)
            if not chosen:
                return None
            skipped |= component.patches.keys() - chosen
        context = UseChecker(self._inference, self._search, self._suppressions, self._references)
        walker = Walker(context, skipped)
        queue = list(component.modules)
        for name in queue:
            walker.module(self._module(name))
            if component.package:
                imported = (walker.imported & self._project.sources.keys()) - set(queue)
                queue += sorted(name for name in imported if within(name, component.package))
        self.definitions |= context.definitions
        return _Walk(context, walker.classes)

    def _module(self, name: str) -> Module:
        module = self.program.module(name)
        assert isinstance(module, Module)
        return module

    def _check_concrete_classes(self, walks: list[_Walk]) -> None:
        """Check the abstract methods and constructors of the classes that can have instances.

        This runs after all walks, because only then is it known which classes serve merely as
        bases. Such a class may leave abstract methods to its subclasses.
        """
        instantiated = {cls for walk in walks for cls in walk.context.instantiated}
        subclasses = [cls for walk in walks for cls in walk.classes]
        bases = {base for cls in subclasses for base in self.program.mro_classes(cls)[1:]}
        self.classes = [cls for cls in subclasses if cls in instantiated or cls not in bases]
        for context, classes in walks:
            try:
                with self.program.budget.for_one_module():
                    for cls, position in classes.items():
                        context.statement = cls.statement
                        context.scope_path, context.guard = position
                        if cls in instantiated:
                            check_abstract_methods(context, cls)
                        elif not (cls in bases or is_meant_to_be_abstract(cls)):
                            check_abstract_methods(context, cls)
                            check_constructor(context, cls)
            except SourceError as error:
                context.report_unreadable(str(error))

    def _module_report(self, name: str, walk: _Walk | None, hints: bool) -> ModuleReport:
        if walk is None:
            return ModuleReport(name, Verdict.NOT_NEEDED)
        findings = sorted(set(walk.context.final_findings()))
        severities = {finding.severity for finding in findings}
        tested = self._project.strict and self._engine.is_tested(self._release.version)
        if Severity.BROKEN in severities:
            verdict = Verdict.BROKEN
        elif Severity.UNDECIDED in severities:
            verdict = Verdict.UNDECIDED
        else:
            # The engine suite covers our own modules, and not those of other packages.
            in_suite = name in self._engine.modules or name == ADAPTER
            verdict = Verdict.TESTED if tested and in_suite else Verdict.FITS
        if hints:
            findings = self._with_hints(findings)
        return ModuleReport(name, verdict, tuple(findings), tuple(sorted(walk.context.uses)))

    def _with_hints(self, findings: list[Finding]) -> list[Finding]:
        lost = {
            finding: (finding.kind, finding.symbol)
            for finding in findings
            if finding.kind in _GONE and finding.severity is Severity.BROKEN
        }
        # A suggestion is optional, so an unreadable source or an exceeded budget just gives none.
        with contextlib.suppress(SourceError), self.program.budget.for_one_module():
            for key in lost.values():
                if key not in self._suggestions:
                    self._suggestions[key] = suggest_replacements(self.program, self._search, *key)
        hints = {finding: self._suggestions.get(key, ()) for finding, key in lost.items()}
        return [replace(finding, moved_to=hints.get(finding, ())) for finding in findings]
