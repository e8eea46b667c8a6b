"""The rules for a subclass of an engine class."""

import pytest

from tests.unit.check.synthetic import finding_lines


def check(workspace, base, override, caller="", how="ours", **options):
    engine = f"import abc\nclass Base(abc.ABC):\n {base}\n{caller}"
    code = f"from motor.core import Base\nclass Mine(Base):\n {override}"
    return finding_lines(getattr(workspace, how)(engine, code, **options))


@pytest.mark.parametrize(
    ("base", "override", "kind"),
    [
        ("a, b", "a, b", None),
        ("a, b", "a, b, extra=None", None),
        ("a, b", "*args, **kwargs", None),
        ("a, b", "x, y, /", None),
        ("a, b, new=None", "a, b", None),
        ("a, b, new", "a, b", "override mismatch"),
        ("a, *, new", "a", "override mismatch"),
        ("a", "a, b", "parameter removed"),
        ("a, **kwargs", "a, b, **kwargs", "parameter removed"),
        ("a, c", "a, b", "parameter renamed"),
        ("b, a", "a, b", "parameter reordered"),
    ],
)
def test_an_override_takes_what_the_base_does(workspace, base, override, kind):
    found = check(workspace, f"def hook(self, {base}): ...", f"def hook(self, {override}): ...")
    assert found == ([f"broken: {kind}: Base.hook"] if kind else [])


@pytest.mark.parametrize("base", ["a, new=None", "a, **kwargs"])
def test_an_optional_parameter_breaks_an_override_once_the_engine_passes_it(workspace, base):
    classes = f"def hook(self, {base}): ...", "def hook(self, a): ..."
    assert check(workspace, *classes, "def step(c): c.hook(1)") == []
    passing = "def step(c): c.hook(\n1, new=2)"
    assert check(workspace, *classes, passing) == ["broken: override mismatch: Base.hook"]


@pytest.mark.parametrize(
    ("base", "override", "kind"),
    [
        ("async def hook(self): ...", "def hook(self): ...", "became async"),
        ("def hook(self): ...", "async def hook(self): ...", "became sync"),
        ("@property\n def hook(self): ...", "def hook(self): ...", "became a property"),
        ("def hook(self): ...", "@property\n def hook(self): ...", "became a method"),
        ("def hook(self): ...", "hook = True", "became a method"),
        ("@classmethod\n def hook(cls): ...", "def hook(self): ...", "override mismatch"),
        ("def hooks(self): ...", "def hook(self): ...", "hook gone"),
        ("pass", "hook = True", "hook gone"),
        ("@abc.abstractmethod\n def hook(self): ...", "pass", "new abstract method"),
    ],
)
def test_an_override_is_the_same_kind_of_member(workspace, base, override, kind):
    assert check(workspace, base, override) == [f"broken: {kind}: Base.hook"]


@pytest.mark.parametrize(
    ("passed", "expected"),
    [("Step | None", []), ("Later", []), ("Other", ["broken: type changed: Base.hook"])],
)
def test_our_annotation_has_to_be_what_the_base_passes(workspace, passed, expected):
    classes = "class Step: ...\nclass Later(Step): ...\nclass Other: ..."
    override = "def hook(self, step: Step): ...\nfrom motor.core import Step"
    assert check(workspace, f"def hook(self, step: {passed}): ...", override, classes) == expected


def test_private_methods_and_fields_are_our_own(workspace):
    assert check(workspace, "pass", "plan: int = 0\n def _helper(self): ...") == []


def test_a_newer_hook_is_required_only_within_its_range(workspace):
    options = {"table": 'variants.hook = ">=2"'}
    assert check(workspace, "pass", "def hook(self): ...", version="1.0", **options) == []
    assert check(workspace, "pass", "def hook(self): ...", **options) == [
        "broken: hook gone: Base.hook"
    ]


def test_a_base_of_ours_may_leave_abstract_methods_to_its_subclass(workspace):
    subclass = "pass\nclass Leaf(Mine):\n def hook(self): ..."
    assert check(workspace, "@abc.abstractmethod\n def hook(self): ...", subclass) == []


def test_a_plugin_may_add_public_methods(workspace):
    assert check(workspace, "pass", "def mine(self): ...", how="plugin") == []


@pytest.mark.parametrize(("call", "severity"), [("1", "note"), ("new=1", "broken")])
def test_a_plugins_parameter_name_matters_only_if_passed_by_keyword(workspace, call, severity):
    classes = "def hook(self, new): ...", "def hook(self, old): ..."
    found = check(workspace, *classes, f"def step(c): c.hook({call})", how="plugin")
    assert found == [f"{severity}: parameter renamed: Base.hook"]
