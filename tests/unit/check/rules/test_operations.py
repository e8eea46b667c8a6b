"""The rule for syntax, such as a loop or a subscript, that needs a special method."""

import textwrap

import pytest

from tests.unit.check.synthetic import finding_lines

ENGINE = """
import contextlib, enum, functools, torch
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

@dataclass
class Cached:
    ids: list[str]

@dataclass(order=True)
class Ranked:
    rank: int

class Pair(NamedTuple):
    cached: Cached
    count: int

class Options(TypedDict):
    size: int

class Bag:
    def __iter__(self) -> Iterator[Cached]: ...
    def __len__(self): ...
    def __enter__(self) -> Cached: ...
    def __add__(self, other): ...

class Rows(Sequence): ...
class Layer(torch.nn.Module): ...
class Weights(torch.Tensor): ...
class Level(enum.IntEnum): ...

class Step:
    cached: Cached
    ranked: Ranked
    pair: Pair
    options: Options
    bag: Bag
    rows: Rows
    layer: Layer
    weights: Weights
    level: Level
    count: int
    name: str
    finished: set[str]
    ids: list[str]
    table: dict[str, Cached]
    dtypes: tuple[int]
    either: Cached | list[Cached]
    future: Awaitable[Cached]
    def computed(self) -> tuple[Cached, int]: ...
    def free(self) -> None: ...
    def stream(self) -> Iterator[Cached]: ...
    async def fetch(self) -> Cached: ...
    @contextlib.contextmanager
    def pinned(self) -> Iterator[Cached]: yield
"""


def using(body):
    header = "import dataclasses\nfrom motor.core import Step\nasync def f(s: Step, anything):\n"
    return header + textwrap.indent(body, "    ")


@pytest.mark.parametrize("how", ["ours", "plugin"])
@pytest.mark.parametrize(
    ("body", "symbol"),
    [
        ("for r in s.cached: pass", "Cached.__iter__"),
        ("async for r in s.bag: pass", "Bag.__aiter__"),
        ("[r for r in s.cached]", "Cached.__iter__"),
        ("a, b = s.cached", "Cached.__iter__"),
        ("print(*s.cached)", "Cached.__iter__"),
        ("[*s.cached]", "Cached.__iter__"),
        ("def g(): yield from s.cached", "Cached.__iter__"),
        ("sorted(s.cached)", "Cached.__iter__"),
        ("zip(anything, s.cached)", "Cached.__iter__"),
        ("for key, (a, b) in s.table.items(): pass", "Cached.__iter__"),
        ("for r in s.layer: pass", "Layer.__iter__"),
        ("print(**s.cached)", "Cached.keys"),
        ("{**s.ids}", "Step.ids"),
        ("s.cached[0]", "Cached.__getitem__"),
        ("s.cached[0] = 1", "Cached.__setitem__"),
        ("del s.cached[0]", "Cached.__delitem__"),
        ("anything in s.cached", "Cached.__contains__"),
        ("len(s.cached)", "Cached.__len__"),
        ("range(s.cached)", "Cached.__index__"),
        ("with s.cached: pass", "Cached.__enter__"),
        ("async with s.bag: pass", "Bag.__aenter__"),
        ("await s.cached", "Cached.__await__"),
        ("c = s.cached\nc()", "Cached.__call__"),
        ("s.cached + 1", "Cached.__add__"),
        ("s.ids + s.cached", "Cached.__radd__"),
        ("c = s.cached\nc *= 2", "Cached.__mul__"),
        ("-s.cached", "Cached.__neg__"),
        ("s.cached > 0", "Cached.__lt__"),
        ("a, b, c, d, e, f = s.computed()", "Step.computed"),
        ("a, b, c, *more = s.computed()", "Step.computed"),
        ("s.computed()[2]", "Step.computed"),
        ("s.computed()[0] = 1", "Step.computed"),
        ("await s.computed()", "Step.computed"),
        ("a, b, c = s.pair", "Pair"),
        ("s.pair[-3]", "Pair"),
        ("a, b = s.count", "Step.count"),
        ("len(s.count)", "Step.count"),
        ("a, b = s.free()", "Step.free"),
        ("s.finished[0]", "Step.finished"),
        ("s.ids['a']", "Step.ids"),
        ("len(s.stream())", "Step.stream"),
        ("with s.table: pass", "Step.table"),
    ],
)
def test_syntax_that_the_type_does_not_allow_is_broken(workspace, how, body, symbol):
    found = finding_lines(getattr(workspace, how)(ENGINE, using(body)))
    assert found == [f"broken: operation gone: {symbol}"]


@pytest.mark.parametrize(
    "body",
    [
        "for r in s.rows: len(s.rows), r in s.rows, s.rows[0]",
        "len(s.bag), 1 in s.bag, s.bag + 1, list(s.bag)",
        "for r in s.weights: s.weights[0] + 1",
        "layer = s.layer\nlayer(1)",
        "s.level > 1, s.level + 1, range(s.level)",
        "s.ranked < s.ranked",
        "s.cached * anything, s.cached == 1, '%s' % s.cached",
        "for r in s.either: pass",
        "a, b = s.name",
        "a, b = s.dtypes",
        "a, b, *none = s.computed()",
        "r = s.computed()\nif len(r) == 3: a, b, c = r",
        "r = s.computed()\nr += (1,)\na, b, c = r",
        "if isinstance(s.cached, list): s.cached[0]",
        "print(**s.options), s.options['size'], s.table['a']",
        "async with anything as c: await c",
    ],
)
def test_syntax_that_the_type_allows_is_no_finding(workspace, body):
    assert finding_lines(workspace.plugin(ENGINE, using(body))) == []


@pytest.mark.parametrize(
    "body",
    [
        "for c in s.bag: c.X",
        "c, count = s.pair\nc.X",
        "s.pair[0].X",
        "*_, c, count = s.computed()\nc.X",
        "s.computed()[-2].X",
        "with s.bag as c: c.X",
        "with s.pinned() as c: c.X",
        "(await s.fetch()).X",
        "(await s.future).X",
        "dataclasses.replace(s.cached, X=[])",
    ],
)
def test_types_are_followed_through_syntax(workspace, body):
    assert finding_lines(workspace.ours(ENGINE, using(body.replace("X", "ids")))) == []
    assert finding_lines(workspace.ours(ENGINE, using(body))) == ["broken: field gone: Cached.X"]


def test_a_typed_dicts_key_is_a_field(workspace):
    assert finding_lines(workspace.plugin(ENGINE, using("s.options['X']"))) == [
        "broken: attribute gone: Options.X"
    ]


@pytest.mark.parametrize(
    "body",
    [
        "try: a, b, c = s.computed()\nexcept ValueError: pass",
        "try: list(s.cached)\nexcept TypeError: pass",
        "if hasattr(s.cached, '__iter__'): list(s.cached)",
        "if not hasattr(s.cached, 'ids'): list(s.cached)",
    ],
)
def test_guarded_syntax_is_a_note(workspace, body):
    report = workspace.plugin(ENGINE, using(body))
    assert report.fits and len(report.findings) == 1
