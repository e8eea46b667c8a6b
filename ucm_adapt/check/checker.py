"""Checks a subject against one release."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ucm_adapt.check.errors import SourceError, TargetError
from ucm_adapt.check.findings import Finding, Kind, ModuleReport, Report, Severity, Verdict
from ucm_adapt.check.projects import ADAPTER, Part, Subject
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Module
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.resolve.names.search import Search
from ucm_adapt.check.resolve.names.suggestions import successors
from ucm_adapt.check.resolve.types.evaluator import evaluate
from ucm_adapt.check.resolve.types.inference import Inference, PluginContext
from ucm_adapt.check.resolve.types.version_tests import Versions
from ucm_adapt.check.rules.matrix import match_matrix
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.rules.plugins.monkey_patches import find_grafts
from ucm_adapt.check.rules.plugins.references import Place, Traffic
from ucm_adapt.check.rules.plugins.suppressions import Excuses
from ucm_adapt.check.rules.subclasses import (
    check_abstract_methods,
    check_constructor,
    is_meant_to_be_abstract,
)
from ucm_adapt.check.rules.uses import Audit
from ucm_adapt.check.rules.walker import Walker
from ucm_adapt.check.source.files import within
from ucm_adapt.check.source.targets import Release
from ucm_adapt.compat import matrix

_GONE = {Kind.MODULE_GONE, Kind.NAME_GONE, Kind.ATTRIBUTE_GONE, Kind.FIELD_GONE, Kind.HOOK_GONE}
_Walk = tuple[Audit, dict[Class, tuple[Place, Guard]]]


class Checker:
    def __init__(self, engine: matrix.Engine, release: Release, subject: Subject) -> None:
        self._engine = engine
        self._release = release
        self._subject = subject
        self.program = Program(engine.name, release.sources, subject.sources)
        self._search = Search(self.program, release.sources, subject.sources)
        self._successors: dict[tuple[Kind, str], tuple[str, ...]] = {}
        self._traffic = Traffic()
        self._excuses = plugin = None
        if not subject.strict:
            modules = (self._module(name) for part in subject.parts for name in part.modules)
            grafts = find_grafts(Inference(self.program, evaluate, ()), modules)
            self.program.forget_bases(grafts.donors)
            self._excuses = Excuses(self.program, self._search, grafts, self._traffic)
            plugin = PluginContext(
                Versions(self.program, release.version), self._search.is_set_once
            )
        variants = matrix.selected(subject.variants, release.version)
        self._inference = Inference(self.program, evaluate, variants, plugin)
        self.definitions: dict[str, Definition] = {}  # of each symbol in the report's contract
        self.classes: list[Class] = []  # the subject's, but for those that only serve as a base

    def report(self, hints: bool = True) -> Report:
        """`hints` adds where each lost symbol probably moved, for which every file is read."""
        engine, release, ours = self._engine, self._release, self._subject.strict
        if ours:
            with self.program.budget.for_one_module():
                match_matrix(self.program, self._subject)
        walks = {part.name: self._walk(part) for part in self._subject.parts}
        self._check_concrete_classes([walk for walk in walks.values() if walk])
        modules = [
            self._judge(name, walk[0], hints) if walk else ModuleReport(name, Verdict.NOT_NEEDED)
            for name, walk in walks.items()
        ]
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

    def _walk(self, part: Part) -> _Walk | None:
        left_out = self._subject.variants.keys() - self._inference.variants
        if part.patches is not None:
            chosen = matrix.selected(part.patches, self._release.version)
            if not chosen:
                return None
            left_out |= part.patches.keys() - chosen
        audit = Audit(self._inference, self._search, self._excuses, self._traffic)
        walker = Walker(audit, left_out)
        queue = list(part.modules)
        for name in queue:
            walker.module(self._module(name))
            reached = sorted(walker.imported & self._subject.sources.keys() - set(queue))
            queue += (name for name in reached if part.package and within(name, part.package))
        self.definitions |= audit.definitions
        return audit, walker.classes

    def _module(self, name: str) -> Module:
        module = self.program.module(name)
        assert isinstance(module, Module)
        return module

    def _check_concrete_classes(self, walks: list[_Walk]) -> None:
        """A class that only serves as a base may leave abstract methods to its subclasses."""
        instantiated = {cls for audit, _ in walks for cls in audit.instantiated}
        bases = {b for _, classes in walks for c in classes for b in self.program.classes(c)[1:]}
        self.classes = [
            cls
            for _, classes in walks
            for cls in classes
            if cls in instantiated or cls not in bases
        ]
        for audit, classes in walks:
            try:
                with self.program.budget.for_one_module():
                    for cls, (audit.place, audit.guard) in classes.items():
                        audit.statement = cls.statement
                        if cls in instantiated:
                            check_abstract_methods(audit, cls)
                        elif not (cls in bases or is_meant_to_be_abstract(cls)):
                            check_abstract_methods(audit, cls)
                            check_constructor(audit, cls)
            except SourceError as error:
                audit.unreadable(str(error))

    def _judge(self, name: str, audit: Audit, hints: bool) -> ModuleReport:
        findings = sorted(set(audit.conclusions()))
        severities = {finding.severity for finding in findings}
        tested = self._subject.strict and self._engine.is_tested(self._release.version)
        if Severity.BROKEN in severities:
            verdict = Verdict.BROKEN
        elif Severity.UNDECIDED in severities:
            verdict = Verdict.UNDECIDED
        else:
            # The engine suite has run our modules, not other packages'.
            in_suite = name in self._engine.modules or name == ADAPTER
            verdict = Verdict.TESTED if tested and in_suite else Verdict.FITS
        if hints:
            findings = self._with_hints(findings)
        return ModuleReport(name, verdict, tuple(findings), tuple(sorted(audit.uses)))

    def _with_hints(self, findings: list[Finding]) -> list[Finding]:
        lost = {f: (f.kind, f.symbol) for f in findings if f.kind in _GONE}
        lost = {f: key for f, key in lost.items() if f.severity is Severity.BROKEN}
        # A hint is only a guess, so what cannot be read, or is past the limit, just gives none.
        with contextlib.suppress(SourceError), self.program.budget.for_one_module():
            for key in lost.values():
                if key not in self._successors:
                    self._successors[key] = successors(self.program, self._search, *key)
        hints = {finding: self._successors.get(key, ()) for finding, key in lost.items()}
        return [replace(finding, moved_to=hints.get(finding, ())) for finding in findings]
