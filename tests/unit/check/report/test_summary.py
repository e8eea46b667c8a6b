"""The one-screen summary of a diff: its wording, its order and its size."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucm_adapt.check.diff.changes import compare
from ucm_adapt.check.findings import Change, ChangeKind, Comparison, Role
from ucm_adapt.check.report import render
from ucm_adapt.check.report.summary import summarize

BASE = "class Base:\n    def hook(self): ...\n"
SUBCLASS = "from motor.core import Base\nclass Mine(Base):\n    def hook(self): ...\n"


def step(workspace, old, new, ours):
    return compare(workspace.checker(old, ours, version="1.0"), workspace.checker(new, ours))


def entries(comparison):
    return [entry for section in summarize(comparison) for entry in section.entries]


def with_members(code):
    return BASE + textwrap.indent(code, "    ")


def made_of(*changes):
    return Comparison("motor", "1.0", "2.0", changes)


def many(kind, count):
    return [
        Change(kind, f"motor.core:Base.{kind.name}{i}", (Role.CALLS,), inherited=True)
        for i in range(count)
    ]


def test_the_summary_goes_from_what_is_gone_to_changed_bodies(workspace):
    ours = SUBCLASS + "from motor.core import a, b, c, d\na(); b(); c(); d()"
    old = BASE + "def a(): ...\ndef b(): ...\ndef c(): ...\ndef d(): ..."
    core = with_members("def reset(self): pass\n")
    core += "from .new import c\ndef a(): return 1\ndef b(size=1): ..."
    result = step(workspace, old, {"core.py": core, "new.py": "def c(): ..."}, ours)
    assert render.comparison_as_text(result, summary_only=True).splitlines() == [
        "motor 1.0 to 2.0: 5 changes in what is used",
        "",
        "Removed (1)",
        "  d (we call)",
        "",
        "Moved (1)",
        "  c (we call): now in motor.new",
        "",
        "New in Base and not overridden, so the default applies (1)",
        "  reset: does nothing",
        "",
        "Changed signatures (1)",
        "  b (we call): adds size=1",
        "",
        "Changed bodies (1)",
        "  a (we call): +1 -1 lines",
    ]


def test_a_step_without_changes_is_one_line():
    assert len(render.comparison_as_text(made_of()).splitlines()) == 1


@pytest.mark.parametrize(
    ("member", "entry"),
    [
        ("def new(self): ...", "new: does nothing"),
        (
            "def new(self):\n  'Frees it, e.g. now. Or not.'",
            "new: does nothing. Frees it, e.g. now.",
        ),
        ("def new(self): return (1,  # why\n  2)", "new: returns (1, 2)"),
        ("def new(self): raise KeyError('x')", "new: raises KeyError"),
        ("def new(self): self.hook()", "new: calls self.hook"),
        ("def new(self):\n  a = 1\n  return a", "new"),
        (f"def new(self):\n  'Its size.'\n  return {'x' * 60}", "new: Its size."),
        ("@abstractmethod\ndef new(self): ...", "new: abstract, so it has no default"),
        ("new = False\n'Whether it is.'", "new: is False. Whether it is."),
        ("new: int", "new"),
        ("class new:\n  'A state.'", "new: A state."),
    ],
)
def test_a_new_member_of_a_base_is_shown_with_its_default(workspace, member, entry):
    assert entries(step(workspace, BASE, with_members(member), SUBCLASS)) == [entry]


def test_abstract_methods_lead_and_private_members_trail(workspace):
    new = "def _a(self): ...\nb = 1\ndef c(self): self.d = 2\n@abstractmethod\ndef e(self): ..."
    shown = entries(step(workspace, BASE, with_members(new), SUBCLASS))
    assert [entry.partition(":")[0] for entry in shown] == ["e", "c", "b", "d", "_a"]


@pytest.mark.parametrize(
    ("ours", "is_listed"),
    [
        ("    def new(self): ...", False),
        ("    def new(self): ...\nclass Child(Mine): ...", False),
        ("class Child(Mine):\n    def new(self): ...", False),
        ("    def new(self): ...\nclass Other(Base): ...", True),
        ("    def _run(self): self.new()", True),
    ],
)
def test_a_new_hook_is_listed_only_if_a_class_of_ours_inherits_it(workspace, ours, is_listed):
    result = step(workspace, BASE, with_members("def new(self): ..."), SUBCLASS + ours)
    assert [section.count for section in summarize(result)] == [1]
    assert entries(result) == ["new: does nothing"] * is_listed


@pytest.mark.parametrize(
    ("new", "said"),
    [
        ("def f(a, c, *rest)", "drops b=1; adds c, *rest"),
        ("def f(b, a)", "parameters reordered; b is now required"),
        ("def f(a, b=2)", "default now b=2"),
        ("def f(a, *, b=1)", "b is now keyword-only"),
        ("def f(a, /, b=1)", "a is now positional-only"),
        ("def f(a: int, b=1) -> str", "another type for a; result now str"),
        ("async def f(a, b=1)", "was a function, now an async function"),
        ("@cache\ndef f(a, b=1)", "now @cache"),
    ],
)
def test_a_changed_signature_says_what_differs(workspace, new, said):
    result = step(workspace, "def f(a, b=1): ...", f"{new}: ...", "from motor.core import f\nf(0)")
    assert entries(result) == [f"f (we call): {said}"]


@pytest.mark.parametrize(
    ("annotation", "said"),
    [("str", "now str, was int"), (f"Annotated[int, '{'help ' * 20}']", "another annotation")],
)
def test_an_attributes_types_are_shown_if_they_are_short(workspace, annotation, said):
    ours = "from motor.core import Pool\ndef size(pool: Pool): return pool.size"
    result = step(workspace, "class Pool: size: int", f"class Pool: size: {annotation}", ours)
    assert entries(result) == [f"Pool.size (we read): {said}"]


def test_a_record_that_we_construct_shows_its_new_field(workspace):
    old = "from dataclasses import dataclass\n@dataclass\nclass Step:\n    size: int\n"
    result = step(workspace, old, old + "    rank: int = 0", "from motor.core import Step\nStep(1)")
    assert entries(result) == ["Step (we call): adds rank=..."]


def test_a_class_that_moved_stands_for_its_members(workspace):
    core = "class Request:\n    salt = 0\n    size = 0"
    ours = "from motor.core import Request\ndef key(r: Request): return r.salt, r.size"
    result = step(workspace, core, {"core.py": "from .new import Request", "new.py": core}, ours)
    assert entries(result) == ["Request (we read): now in motor.new, with 2 members"]


def test_bodies_are_ranked_by_how_closely_we_depend_on_them_and_then_by_size():
    sizes = [("read", Role.READS, 9), ("called", Role.CALLS, 5)]
    sizes += [("small", Role.WRAPS, 1), ("large", Role.OVERRIDES, 2)]
    changes = (Change(ChangeKind.BODY, f"m:{name}", (r,), ("+x",) * n) for name, r, n in sizes)
    shown = [entry.split()[0] for entry in entries(made_of(*changes))]
    assert shown == ["large", "small", "called", "read"]


def test_symbols_of_the_same_name_keep_their_modules():
    changes = (Change(ChangeKind.REMOVED, f"{module}:free", (Role.CALLS,)) for module in "ab")
    assert entries(made_of(*changes)) == ["a:free (we call)", "b:free (we call)"]


def test_a_long_section_does_not_crowd_out_a_later_one():
    result = made_of(*many(ChangeKind.MOVED, 100), *many(ChangeKind.ADDED, 9))
    moved, added = summarize(result)
    assert (len(added.entries), added.more) == (9, 0)
    assert f"  and {moved.more} more" in render.comparison_as_text(result, summary_only=True)


@settings(deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 60), min_size=5, max_size=5), st.text(), st.integers(1, 200))
def test_any_step_fits_the_screen_and_what_is_left_out_is_counted(counts, text, repeats):
    changes = [c for kind, n in zip(ChangeKind, counts, strict=True) for c in many(kind, n)]
    changes += [Change(ChangeKind.SIGNATURE, "m:odd", (Role.WRAPS,), detail=text * repeats)]
    result = made_of(*changes, Change(ChangeKind.ADDED, "m:adopted", (Role.CALLS,)))
    lines = render.comparison_as_text(result, summary_only=True).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 120
    *listed, _ = sections = summarize(result)
    assert sum(section.count for section in sections) == len(result.changes)
    assert all(s.entries and len(s.entries) + s.more == s.count for s in listed)
    assert len(lines) == 40 or not any(section.more for section in listed)
