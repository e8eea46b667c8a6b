"""Code that a flag of the matrix rules out is not checked, and all other code still is."""

import textwrap

import pytest

from tests.unit.check.synthetic import finding_lines
from ucm_adapt.errors import MatrixError

ENGINE = "class Config: ..."
TABLE = 'flags.is_new = ">=2"'


def adapter(body):
    head = "from motor.core import Config\nfrom ucm_adapt.compat.matrix import flag\n"
    body = textwrap.dedent(body).replace("IS_NEW", 'flag("motor", "is_new")')
    return f"{head}def read(c: Config, other):\n{textwrap.indent(body, '    ')}\n"


def checked(workspace, body, version):
    """The attributes that are reported, since the engine has none of them."""
    report = workspace.ours(ENGINE, adapter(body), table=TABLE, version=version)
    return sorted(line.rpartition(".")[2] for line in finding_lines(report))


@pytest.mark.parametrize(
    ("body", "on_old", "on_new"),
    [
        ("return IS_NEW and c.new", [], ["new"]),
        ("return IS_NEW and other and c.new", [], ["new"]),
        ("return not IS_NEW or c.new", [], ["new"]),
        ("return (IS_NEW and c.new) or c.both", ["both"], ["both", "new"]),
        ("return c.new if IS_NEW else c.old", ["old"], ["new"]),
        ("if IS_NEW:\n    c.new\nelse:\n    c.old\nc.both", ["both", "old"], ["both", "new"]),
        ("if IS_NEW:\n    c.new\nelif c.old:\n    c.older", ["old", "older"], ["new"]),
        ("if IS_NEW and c.new:\n    c.newer", [], ["new", "newer"]),
        ("if not IS_NEW:\n    return c.old\nc.new", ["old"], ["new"]),
        ("if other:\n    if not IS_NEW:\n        return\nc.both", ["both"], ["both"]),
        ("if IS_NEW and other:\n    return\nc.both", ["both"], ["both"]),
        ("return other or (c.both and IS_NEW)", ["both"], ["both"]),
    ],
)
def test_a_flag_selects_the_code_that_is_checked(workspace, body, on_old, on_new):
    assert checked(workspace, body, "1.0") == on_old
    assert checked(workspace, body, "2.0") == on_new


def test_a_function_of_ours_that_is_called_flag_rules_nothing_out(workspace):
    code = adapter("return IS_NEW and c.new") + "def flag(engine, name): ...\n"
    code = code.replace("from ucm_adapt.compat.matrix import flag\n", "")
    assert not workspace.ours(ENGINE, code, table=TABLE, version="1.0").fits


@pytest.mark.parametrize(
    ("body", "table", "message"),
    [
        ("return IS_NEW", "", r"tests is_new: add it to \[motor\.flags\]"),
        ("return other", TABLE, r"motor\.flags\.is_new: no code tests this flag"),
    ],
)
def test_the_matrix_and_the_code_have_to_name_the_same_flags(workspace, body, table, message):
    with pytest.raises(MatrixError, match=message):
        workspace.ours(ENGINE, adapter(body), table=table)
