"""A third-party plugin is broken only by what would fail when it runs."""

import pytest

from tests.unit.check.synthetic import finding_lines
from ucm_adapt.check import Verdict
from ucm_adapt.check.errors import TargetError

ENGINE = """
import abc
class Metadata(abc.ABC):
    def size(self): ...
class Paged(Metadata):
    pages: int
class Runner(abc.ABC):
    @abc.abstractmethod
    def run(self): ...
"""
GONE = "from motor.core import gone"


def severities(report):
    return [finding.severity.value for finding in report.findings]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (GONE, ["broken"]),
        (f"def f():\n {GONE}", ["broken"]),
        (f"try: {GONE}\nexcept ValueError: pass", ["broken"]),
        (f"try: {GONE}\nexcept (OSError, ImportError): gone = None", ["note"]),
        (f"try: {GONE}\nexcept: pass", ["note"]),
        (f"with suppress(ImportError): {GONE}", ["note"]),
        (f"if typing.TYPE_CHECKING: {GONE}", ["note"]),
        (f"if version < (1, 0): {GONE}", ["note"]),
        (f"if motor.__version__ < '1': {GONE}", ["note"]),
        (f"if is_motor_version('1'): {GONE}", ["note"]),
        (f"if metadata.version('motor') < '1': {GONE}", ["note"]),
        (f"if needs_conversion: {GONE}", ["broken"]),
        (f"if motor_config.schema_version > 1: {GONE}", ["broken"]),
        (f"try: {GONE}\nexcept ImportError as e: raise RuntimeError('old') from e", ["broken"]),
        (f"try: {GONE}\nexcept ImportError: raise\nexcept Exception: pass", ["broken"]),
        (f"try: {GONE}\nexcept ImportError: sys.exit(1)", ["broken"]),
        (f"try: {GONE}\nexcept ImportError:\n if required: raise", ["note"]),
        (f"def f():\n try: {GONE}\n except ImportError:\n  if lax: return\n  raise", ["note"]),
        (f"try: from motor.core import Paged\nexcept ImportError: {GONE}", ["note"]),
        (f"try: import motor.old\nexcept ImportError: {GONE}", ["note", "broken"]),
    ],
)
def test_a_guarded_import_is_a_note(workspace, code, expected):
    report = workspace.plugin(ENGINE, code)
    assert severities(report) == expected
    assert report.verdicts == {"addon": Verdict.BROKEN if "broken" in expected else Verdict.FITS}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("m.gone", ["broken"]),
        ("try: m.gone\n except Exception: pass", ["broken"]),
        ("try: m.gone\n except AttributeError: pass", ["note"]),
        ("return m.gone if hasattr(m, 'gone') else 0", ["note"]),
        ("if hasattr(m, 'new'): return m.size()\n return m.gone", ["note"]),
        ("if not hasattr(m, 'size'): return\n return m.gone", ["broken"]),
        ("getattr(m, 'gone', None)", []),
        ("m.pages", ["note"]),
        ("m.mine\nclass Mine(Metadata):\n mine: int", ["note"]),
        ("m.added = 1\n m.added", ["note"]),
        ("m.added\ndef g(module): inject(module.Metadata, 'added', 1)", ["note"]),
        ("m.added\ndef g(other: Runner): other.added = 1", ["broken"]),
        ("submit(m.size)", []),
        ("m.size > 0", ["broken"]),
        ("Metadata.register(list)", []),
    ],
)
def test_an_absent_attribute_is_a_break_unless_the_plugin_provides_for_it(
    workspace, body, expected
):
    code = f"from motor.core import Metadata, Runner\ndef f(m: Metadata):\n {body}"
    assert severities(workspace.plugin(ENGINE, code)) == expected


def test_a_class_whose_methods_are_copied_is_not_judged_by_its_bases(workspace):
    source = "from motor.core import Runner\nclass Copy(Runner):\n def step(self): self.batch\n"
    assert len(workspace.plugin(ENGINE, source).findings) == 2
    assert (
        workspace.plugin(ENGINE, source + "def apply(real): real.step = Copy.step").findings == []
    )


def test_unannotated_parameters_of_an_override_have_the_bases_types(workspace):
    engine = "class Request: ...\nclass Base:\n def hook(self, request: Request): ..."
    code = "from motor.core import Base\nclass Mine(Base):\n def hook(self, request): request.id"
    assert finding_lines(workspace.plugin(engine, code)) == ["broken: attribute gone: Request.id"]


def test_only_modules_that_use_the_engine_get_a_verdict(workspace):
    files = {
        "addon/__init__.py": "from addon import fast\nfast.go()",
        "addon/fast.so": "",
        "addon/old/a.py": GONE,
        "addon/b.py": "import motor",
    }
    assert workspace.plugin(ENGINE, files).verdicts == {"addon.b": "fits", "addon.old.a": "broken"}
    assert workspace.plugin(ENGINE, files, ["addon/old/*"]).verdicts == {"addon.b": "fits"}
    with pytest.raises(TargetError, match="matches none"):
        workspace.plugin(ENGINE, files, ["addon/odl/*"])


def test_a_plugin_that_cannot_be_parsed_is_undecided(workspace):
    assert finding_lines(workspace.plugin(ENGINE, "print 'x'")) == [
        "undecided: unreadable source: motor"
    ]


def test_a_plugin_that_never_uses_the_engine_is_an_error(workspace):
    with pytest.raises(TargetError, match="does not use motor"):
        workspace.plugin(ENGINE, "import os")
