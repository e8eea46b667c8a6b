"""The rules for attributes, and the inference that finds each attribute's owner."""

import textwrap

import pytest

from tests.unit.check.synthetic import finding_lines

ENGINE = """
from dataclasses import dataclass
from enum import Enum
from typing import Optional, TypeVar

@dataclass
class Block:
    number: int

class Pinned(Block):
    count: int

class Role(Enum):
    WORKER = 1

Blocks = list[Block]
T = TypeVar("T", bound=Block)

class Base:
    def __init__(self, null: Block):
        self.null = null

class Pool(Base):
    maybe: Optional["Block"]
    by_name: dict[str, Blocks] | None
    bounded: T

    def __init__(self):
        self.late = None
        self.made = [Block(i) for i in range(3)]
        self.mystery = next(iter(self.mystery_source()))

    def fill(self):
        self.late = Block(0)

    def pair(self) -> tuple[int, Block]: ...

    def mystery_source(self): ...

    @property
    def head(self) -> Block: ...
"""


def using(body):
    header = "from motor.core import Block, Pinned, Pool, Role\ndef f(pool: Pool, anything):\n"
    return header + textwrap.indent(body, "    ")


@pytest.mark.parametrize(
    "body",
    [
        "pool.null.X",
        "pool.maybe.X",
        "pool.head.X",
        "pool.late.X",
        "pool.bounded.X",
        "pool.made[0].X",
        "pool.by_name['a'][1:][0].X",
        "pool.by_name.get('a').pop().X",
        "pool.pair()[1].X",
        "_, block = pool.pair()\nblock.X",
        "for name, blocks in pool.by_name.items():\n  for b in blocks: b.X",
        "[b.X for _, b in enumerate(reversed(pool.made))]",
        "{i: b for i, b in zip(anything, pool.made)}[0].X",
        "sorted(pool.made, key=lambda b: b.X)",
        "next(iter(pool.by_name.values()))[0].X",
        "kept = []\nkept.append(pool.head)\nkept[0].X",
        "block: Block = anything\nblock.X",
        "if (b := pool.maybe) is not None: b.X",
        "b = None\nif anything: b = pool.head\nb.X",
        "if isinstance(anything, Block): anything.X",
        "if not isinstance(anything, Block): return\nanything.X",
        "assert isinstance(anything, Block)\nanything.X",
        "match anything:\n  case Block(X=1): pass",
        "f'{pool.head.X}'",
        "def inner(): return pool.head.X",
        "getattr(pool.head, 'X')",
        "pool.head.X = 1",
        "pool.head.X += 1",
        "Block(1).X",
    ],
)
def test_a_gone_field_is_found_through(workspace, body):
    assert finding_lines(workspace.ours(ENGINE, using(body.replace("X", "number")))) == []
    assert finding_lines(workspace.ours(ENGINE, using(body))) == ["broken: field gone: Block.X"]


def test_self_attributes_carry_their_class(workspace):
    adapter = """
    from motor.core import Pool
    class Mine(Pool):
        def _f(self): return self.null.gone, self._kept.lost, self.dropped
        def __init__(self, pool: Pool): self._kept = pool
    """
    assert sorted(finding_lines(workspace.ours(ENGINE, adapter))) == [
        "broken: attribute gone: Pool.dropped",
        "broken: attribute gone: Pool.lost",
        "broken: field gone: Block.gone",
    ]


def test_narrowing_holds_only_inside_its_branch(workspace):
    narrowed = "if isinstance(pool.head, Pinned) and pool.head.count: pool.head.count\n"
    assert workspace.ours(ENGINE, using(narrowed)).fits
    (finding,) = workspace.ours(ENGINE, using(narrowed + "pool.head.count")).findings
    assert (finding.line, finding.moved_to) == (4, ("motor.core:Pinned.count",))


def test_enum_members_are_attributes(workspace):
    report = workspace.ours(ENGINE, using("Role.WORKER.name, Role.WORKERS"))
    assert finding_lines(report) == ["broken: attribute gone: Role.WORKERS"]
    assert report.findings[0].moved_to == ("motor.core:Role.WORKER",)


def test_reading_through_an_unannotated_value_is_undecided_until_we_annotate_it(workspace):
    report = workspace.ours(ENGINE, using("pool.mystery.number"))
    assert finding_lines(report) == ["undecided: untyped value: Pool.mystery_source"]
    assert workspace.ours(ENGINE, using("block: Block = pool.mystery\nblock.number")).fits


def test_an_attribute_that_becomes_any_does_not_silently_go_unchecked(workspace):
    engine = ENGINE.replace('Optional["Block"]', "Any").replace("Optional,", "Any,")
    report = workspace.ours(engine, using("pool.maybe.number"))
    assert finding_lines(report) == ["undecided: untyped value: Pool.maybe"]


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ("class Pool:\n def __getattr__(self, name): ...", "undecided: dynamic lookup"),
        ("import torch\nclass Pool(torch.nn.Module): ...", "undecided: dynamic lookup"),
        ("import abc\nclass Pool(abc.ABC): ...", "broken: attribute gone"),
        ("import msgspec\nclass Pool(msgspec.Struct): ...", "broken: field gone"),
        ("class Pool(Pool): ...", "broken: attribute gone"),
    ],
)
def test_absence_is_certain_only_if_the_whole_class_is_known(workspace, pool, expected):
    report = workspace.ours(pool, "from motor.core import Pool\ndef f(pool: Pool): pool.size")
    assert finding_lines(report) == [f"{expected}: Pool.size"]


@pytest.mark.parametrize(
    ("member", "use", "expected"),
    [
        ("def size(self): ...", "pool.size + 1", ["broken: became a method: Pool.size"]),
        ("def size(self): ...", "return pool.size", ["broken: became a method: Pool.size"]),
        ("def size(self): ...", "later: Callable = pool.size", []),
        (
            "@property\n def size(self): ...",
            "pool.size()",
            ["broken: became a property: Pool.size"],
        ),
        ("size: int", "pool.size()", ["broken: became a property: Pool.size"]),
        ("size: Callable[[], int]", "pool.size()", []),
    ],
)
def test_methods_and_values_are_told_apart(workspace, member, use, expected):
    typing = "from typing import Callable\n"
    adapter = f"{typing}from motor.core import Pool\ndef f(pool: Pool): {use}"
    assert finding_lines(workspace.ours(f"{typing}class Pool:\n {member}", adapter)) == expected
