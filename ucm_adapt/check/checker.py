"""Checks a subject against one release."""

from __future__ import annotations

import functools
from dataclasses import replace

from ucm_adapt.check.agreement import match_matrix
from ucm_adapt.check.audit import Audit
from ucm_adapt.check.definitions import Class, Definition, Module
from ucm_adapt.check.errors import SourceError, TargetError
from ucm_adapt.check.evaluator import evaluate
from ucm_adapt.check.findings import Finding, Kind, ModuleReport, Report, Severity, Verdict
from ucm_adapt.check.grafts import Grafts, find_grafts
from ucm_adapt.check.inference import Inference
from ucm_adapt.check.program import Program
from ucm_adapt.check.search import Search
from ucm_adapt.check.sources import within
from ucm_adapt.check.subclasses import (
    check_abstract_methods,
    check_constructor,
    is_meant_to_be_abstract,
)
from ucm_adapt.check.subjects import ADAPTER, Part, Subject
from ucm_adapt.check.targets import Release
from ucm_adapt.check.walker import Walker
from ucm_adapt.compat import matrix

_GONE = {Kind.MODULE_GONE, Kind.NAME_GONE, Kind.ATTRIBUTE_GONE, Kind.FIELD_GONE, Kind.HOOK_GONE}


class Checker:
    def __init__(self, engine: matrix.Engine, release: Release, subject: Subject) -> None:
        self._engine = engine
        self._release = release
        self._subject = subject
        self.program = Program(engine.name, release.sources, subject.sources)
        self._search = Search(self.program, release.sources, subject.sources)
        self._successors = functools.cache(self._search.successors)
        self._grafts = Grafts()
        if not subject.strict:
            modules = (self._module(name) for part in subject.parts for name in part.modules)
            self._grafts = find_grafts(Inference(self.program, evaluate, ()), modules)
            self.program.forget_bases(self._grafts.donors)
        variants = matrix.selected(subject.variants, release.version)
        self._inference = Inference(self.program, evaluate, variants)
        self.definitions: dict[str, Definition] = {}  # of each symbol in the report's contract
        self.classes: list[Class] = []  # the subject's, but for those that only serve as a base

    def report(self, hints: bool = True) -> Report:
        """`hints` adds where each lost symbol probably moved, for which every file is read."""
        engine, release, ours = self._engine, self._release, self._subject.strict
        if ours:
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

    def _walk(self, part: Part) -> tuple[Audit, list[Class]] | None:
        left_out = self._subject.variants.keys() - self._inference.variants
        if part.patches is not None:
            chosen = matrix.selected(part.patches, self._release.version)
            if not chosen:
                return None
            left_out |= part.patches.keys() - chosen
        audit = Audit(self._inference, self._search, self._subject.strict, self._grafts)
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

    def _check_concrete_classes(self, walks: list[tuple[Audit, list[Class]]]) -> None:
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
            for cls in classes:
                audit.statement = cls.statement
                try:
                    if cls in instantiated:
                        check_abstract_methods(audit, cls)
                    elif not (cls in bases or is_meant_to_be_abstract(cls)):
                        check_abstract_methods(audit, cls)
                        check_constructor(audit, cls)
                except SourceError as error:
                    audit.report(Kind.UNREADABLE, self._engine.name, str(error))

    def _judge(self, name: str, audit: Audit, hints: bool) -> ModuleReport:
        findings = sorted(set(audit.findings))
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
            findings = list(map(self._with_hint, findings))
        return ModuleReport(name, verdict, tuple(findings), tuple(sorted(audit.uses)))

    def _with_hint(self, finding: Finding) -> Finding:
        if finding.kind not in _GONE:
            return finding
        return replace(finding, moved_to=self._successors(finding.kind, finding.symbol))
