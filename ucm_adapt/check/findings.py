"""What a check or a comparison returns: plain data, which `render` presents."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Kind(str, Enum):
    MODULE_GONE = "module gone"
    NAME_GONE = "name gone"
    ATTRIBUTE_GONE = "attribute gone"
    FIELD_GONE = "field gone"
    HOOK_GONE = "hook gone"
    PARAMETER_REMOVED = "parameter removed"
    PARAMETER_RENAMED = "parameter renamed"
    PARAMETER_REORDERED = "parameter reordered"
    PARAMETER_REQUIRED = "parameter required"
    TYPE_CHANGED = "type changed"
    OVERRIDE_MISMATCH = "override mismatch"
    NEW_ABSTRACT_METHOD = "new abstract method"
    BECAME_METHOD = "became a method"
    BECAME_PROPERTY = "became a property"
    BECAME_ASYNC = "became async"
    BECAME_SYNC = "became sync"
    BECAME_READ_ONLY = "became read-only"
    OPERATION_GONE = "operation gone"
    NO_SINGLE_VARIANT = "no single variant"
    COMPILED = "compiled module"
    DYNAMIC = "dynamic lookup"
    UNTYPED = "untyped value"
    UNREADABLE = "unreadable source"


class Severity(str, Enum):
    BROKEN = "broken"
    UNDECIDED = "undecided"
    NOTE = "note"


class Verdict(str, Enum):
    TESTED = "tested"
    FITS = "fits"
    BROKEN = "broken"
    UNDECIDED = "undecided"
    NOT_NEEDED = "not needed"


class Role(str, Enum):
    """What our code does with an engine symbol."""

    NAMES = "names"
    READS = "reads"
    WRITES = "writes"
    CALLS = "calls"
    SUBCLASSES = "subclasses"
    OVERRIDES = "overrides"
    WRAPS = "wraps"


_UNDECIDED = {Kind.COMPILED, Kind.DYNAMIC, Kind.UNTYPED, Kind.UNREADABLE}


def severity_of(kind: Kind) -> Severity:
    return Severity.UNDECIDED if kind in _UNDECIDED else Severity.BROKEN


@dataclass(frozen=True, order=True)
class Finding:
    path: str  # of our file
    line: int
    symbol: str  # the engine's, as in `package.module:Class.method`
    kind: Kind
    severity: Severity
    detail: str
    moved_to: tuple[str, ...] = ()  # likely successors, the best first


@dataclass(frozen=True, order=True)
class Use:
    """One entry of the contract: an engine symbol, named by where it is defined."""

    symbol: str
    role: Role
    path: str
    line: int


@dataclass(frozen=True)
class ModuleReport:
    name: str
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    uses: tuple[Use, ...] = ()

    @property
    def fits(self) -> bool:
        return self.verdict not in (Verdict.BROKEN, Verdict.UNDECIDED)


@dataclass(frozen=True)
class Report:
    """One release, checked against our modules or against a plugin's."""

    engine: str
    release: str
    origin: str
    modules: tuple[ModuleReport, ...]
    refusal: str | None = None  # why the release is unsupported, whatever its modules say
    static_only: bool = False  # no release of this engine is ever run

    @property
    def verdicts(self) -> dict[str, Verdict]:
        return {module.name: module.verdict for module in self.modules}

    @property
    def findings(self) -> list[Finding]:
        return [finding for module in self.modules for finding in module.findings]

    @property
    def uses(self) -> list[Use]:
        return [use for module in self.modules for use in module.uses]

    @property
    def is_broken(self) -> bool:
        return bool(self.refusal) or Verdict.BROKEN in self.verdicts.values()

    @property
    def fits(self) -> bool:
        return not self.refusal and all(module.fits for module in self.modules)


class ChangeKind(str, Enum):
    REMOVED = "removed"
    MOVED = "moved"
    SIGNATURE = "signature changed"
    BODY = "body changed"
    ADDED = "added"


ABSTRACT = "abstract, so it has no default"  # the detail of a base's new abstract method


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    symbol: str
    roles: tuple[Role, ...]  # what we do with it, or with the class that gained it
    lines: tuple[str, ...] = ()  # each begins with `+`, `-` or a space
    moved_from: str | None = None
    parameters_added: tuple[str, ...] = ()  # as in `size`, `strict=False` or `*args`
    parameters_removed: tuple[str, ...] = ()
    detail: str = ""  # what else differs in a signature, or a base's new member's default
    doc: str = ""  # the first sentence of that member's docstring
    inherited: bool = False  # a class of ours does not override that member


UNCLASSED = "not classed"


@dataclass(frozen=True)
class NewSetting:
    """A setting of the engine's that is new or that we have not classed, or such a value of one."""

    name: str
    value: str | None
    treatment: str  # keyed, harmless, refused, or UNCLASSED
    reason: str = ""

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


@dataclass(frozen=True)
class Comparison:
    engine: str
    old: str
    new: str
    changes: tuple[Change, ...]
    settings: tuple[NewSetting, ...] = ()
