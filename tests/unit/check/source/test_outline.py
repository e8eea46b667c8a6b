"""Cutting a file into statements, and parsing each on demand."""

import argparse
import ast
import dataclasses
import inspect
import typing

import pytest

from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.source.outline import outline


def statements(source):
    return [statement for top in outline("x.py", source) for statement in top.walk()]


@pytest.mark.parametrize("module", [argparse, dataclasses, typing])
def test_statements_start_where_python_says(module):
    source = inspect.getsource(module)
    clauses = ("@", "else", "finally", "case")
    starts = [s.line for s in statements(source) if s.keyword not in clauses]
    nodes = ast.walk(ast.parse(source))
    assert starts == sorted(n.lineno for n in nodes if isinstance(n, (ast.stmt, ast.ExceptHandler)))


@pytest.mark.parametrize(
    "first",
    [
        'x = """\ndef fake():\n"""',
        "x = '(' # ) it's",
        'x = r"\\""',
        "x = 1 + \\\n    2",
        "x = [\n1, # ]\n]",
        "x = lambda a: a",
        "match = {1: 2}",
        "case: int = 1",
        "match(x)",
        'x = f"{{ {y:#x} {z:\'>{width}}"',
        'x = rf"\\{y}"',
        'x = f"{d["("]} {"#".join(a)}"',
        "x = f'{\n  y # }\n}'",
        "type Pair[T] = tuple[T, T]",
    ],
)
def test_awkward_text_is_one_statement(first):
    found = statements(f"{first}\nlast = 1")
    assert [statement.text for statement in found] == [first, "last = 1"]
    assert found[1].line == first.count("\n") + 2
    assert found[0].node


def test_bodies_on_the_headers_line_and_semicolons_nest_properly():
    one, two = outline("x.py", "class A: x = 1; y = 2;\n@d\nasync def f(a: int): ...\n")
    assert [child.text for child in one.body] == ["x = 1", "y = 2"]
    assert (two.text, two.decorators[0].text, len(two.body)) == ("async def f(a: int):", "@d", 1)


@pytest.mark.parametrize("unclosed", ["x = (", "x = '''", 'x = f"{'])
def test_something_unclosed_is_an_error_with_its_line(unclosed):
    with pytest.raises(SourceError, match=r"x\.py:2: .* never closed"):
        outline("x.py", f"y = 1\n{unclosed}\n")


def test_a_bad_statement_fails_only_when_it_is_needed():
    bad, good = outline("x.py", "x = = 1\ny = 2\n")
    assert good.node
    with pytest.raises(SourceError, match=r"x\.py:1: cannot parse"):
        _ = bad.node
