"""Finding the changes between two releases in what our code uses."""

import pytest

from ucm_adapt.check.diff.changes import compare
from ucm_adapt.check.report import render

ADAPTER = """
from motor.core import Base, free
class Mine(Base):
    def hook(self, step): free(step)
"""
OLD = """
class Base:
    def hook(self, step):
        '''Old words.'''
        return log(step, f"a {step}" " b")

    def unused(self): return 1

def free(blocks):
    if blocks:
        release(blocks)
"""


def comparison(workspace, new):
    return compare(workspace.checker(OLD, ADAPTER, version="1.0"), workspace.checker(new, ADAPTER))


def changes(workspace, new):
    return [(c.kind.value, c.symbol, *c.lines) for c in comparison(workspace, new).changes]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Old words", "New words"),
        ('log(step, f"a {step}" " b")', "(log(\n step,  # why\n f'a {step} b',\n))"),
        ("if blocks:\n        release", "if (blocks): release"),
        ("return 1", "return 2"),
    ],
)
def test_comments_formatting_and_what_we_do_not_use_are_no_change(workspace, old, new):
    assert changes(workspace, OLD.replace(old, new)) == []


def test_a_changed_body_is_shown_with_its_context(workspace):
    assert changes(workspace, OLD.replace("release(", "evict(")) == [
        (
            "body changed",
            "motor.core:free",
            " if blocks:",
            "-    release(blocks)",
            "+    evict(blocks)",
        )
    ]


@pytest.mark.parametrize(
    ("old", "new"), [("        release", "        pass\n    release"), ("if b", "if not b")]
)
def test_indentation_and_operators_are_not_formatting(workspace, old, new):
    assert [change[0] for change in changes(workspace, OLD.replace(old, new))] == ["body changed"]


def test_signatures_removals_and_new_members_of_a_base_are_shown(workspace):
    new = OLD.replace("unused", "fresh").replace("def free", "def drop").replace("step):", "*a):")
    assert changes(workspace, new) == [
        ("removed", "motor.core:free", "-def free(blocks):"),
        (
            "signature changed",
            "motor.core:Base.hook",
            "-def hook(self, step):",
            "+def hook(self, *a):",
        ),
        ("added", "motor.core:Base.fresh", "+def fresh(self):"),
    ]


def test_a_move_with_a_re_export_is_followed(workspace):
    moved = {"core.py": "from .new import Base, free", "new.py": OLD.replace("release(", "evict(")}
    found = [change[:2] for change in changes(workspace, moved)]
    assert found[-2:] == [("moved", "motor.new:free"), ("body changed", "motor.new:free")]


def test_an_attribute_that_moved_with_its_class_is_not_new_as_well(workspace):
    core = "class Request:\n    def __init__(self): self.salt = 0"
    ours = "from motor.core import Request\ndef salt(request: Request): return request.salt"
    moved = {"core.py": "from .new import Request", "new.py": core}
    result = compare(workspace.checker(core, ours, version="1.0"), workspace.checker(moved, ours))
    assert [(change.kind.value, change.symbol) for change in result.changes] == [
        ("moved", "motor.new:Request"),
        ("moved", "motor.new:Request.salt"),
    ]


def test_the_engines_code_cannot_escape_its_fence_or_drive_a_terminal(workspace):
    result = comparison(workspace, OLD.replace("release(blocks)", "x = '''\n```\n\x1b[2J'''"))
    assert "\n````diff\n" in render.comparison_as_markdown(result)
    assert "\x1b" not in render.comparison_as_text(result) + render.comparison_as_markdown(result)
