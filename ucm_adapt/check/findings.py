"""The results of a check or a diff, as plain data. The `report` package prints them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Kind(str, Enum):
    """What is wrong with a use of the engine. docs/check.md explains each kind."""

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
    """Whether a use would fail, cannot be judged from the source, or is known to be harmless."""

    BROKEN = "broken"
    UNDECIDED = "undecided"
    NOTE = "note"


class Verdict(str, Enum):
    """The outcome for one component on one release."""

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
    """One use of the engine that would fail, or that the check cannot judge."""

    path: str  # The path and the line are in the checked code.
    line: int
    symbol: str  # This is the engine's symbol, as in `package.module:Class.method`.
    kind: Kind
    severity: Severity
    detail: str
    moved_to: tuple[str, ...] = ()  # These are the likely replacements, best first.


@dataclass(frozen=True, order=True)
class Use:
    """One entry of the contract: a line of our code that depends on an engine symbol.

    The symbol is named by the module that defines it, not by one that re-exports it.
    """

    symbol: str
    role: Role
    path: str
    line: int


@dataclass(frozen=True)
class ModuleReport:
    """The result for one component: the adapter, a patch module or a plugin's module."""

    name: str
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    uses: tuple[Use, ...] = ()

    @property
    def fits(self) -> bool:
        return self.verdict not in (Verdict.BROKEN, Verdict.UNDECIDED)


@dataclass(frozen=True)
class Report:
    """The result of checking our code, or a plugin, against one release."""

    engine: str
    release: str
    origin: str
    modules: tuple[ModuleReport, ...]
    refusal: str | None = None  # This says why the release is unsupported, if it is.
    static_only: bool = False  # The engine suite never runs on this engine.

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
    """How a symbol differs between two releases. The diff lists changes in this order."""

    REMOVED = "removed"
    MOVED = "moved"
    SIGNATURE = "signature changed"
    BODY = "body changed"
    ADDED = "added"


# This is the `Change.detail` of a base class's new abstract method.
ABSTRACT = "abstract, so it has no default"


@dataclass(frozen=True)
class Change:
    """One difference between two releases in a symbol that our code depends on."""

    kind: ChangeKind
    symbol: str
    # These say what we do with the symbol, or with the class that gained it.
    roles: tuple[Role, ...]
    lines: tuple[str, ...] = ()  # Each line begins with `+`, `-` or a space.
    moved_from: str | None = None
    parameters_added: tuple[str, ...] = ()  # Examples are `size`, `strict=False` and `*args`.
    parameters_removed: tuple[str, ...] = ()
    detail: str = ""  # This is what else differs in a signature, or a new member's default.
    doc: str = ""  # This is the first sentence of a new member's docstring.
    inherited: bool = False  # One of our subclasses does not override the new member.


UNCLASSED = "not classed"


@dataclass(frozen=True)
class NewSetting:
    """An engine setting, or one value of it, that is new or that we have not classed."""

    name: str
    value: str | None
    treatment: str  # This is "keyed", "harmless", "refused" or UNCLASSED.
    reason: str = ""

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


@dataclass(frozen=True)
class Comparison:
    """The result of `ucm-adapt diff` for two releases."""

    engine: str
    old: str
    new: str
    changes: tuple[Change, ...]
    settings: tuple[NewSetting, ...] = ()
