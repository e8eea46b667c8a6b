"""The rules for calls: arguments, generated constructors and coroutines."""

import inspect

import libcst as cst
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ucm_adapt.check.resolve.names.signatures import Arguments, Signature, call_mismatches


def kinds(report):
    return [finding.kind.value for finding in report.findings]


@pytest.mark.parametrize(
    ("parameters", "arguments", "expected"),
    [
        ("blocks, force=False, *, new=None", "blocks, force=True", []),
        ("renamed", "blocks", []),
        ("*args, **kwargs", "blocks, force=True", []),
        ("blocks, force", "*blocks", []),
        ("blocks", "blocks, force=True", ["parameter removed"]),
        ("blocks", "blocks, force", ["parameter removed"]),
        ("blocks, hard", "blocks, force=True", ["parameter renamed"]),
        ("blocks, force", "blocks", ["parameter required"]),
        ("force, blocks", "blocks, force", ["parameter reordered"]),
        ("new=None, blocks=()", "blocks", ["parameter reordered"]),
        ("front: bool = False", "[1]", ["parameter reordered"]),
    ],
)
def test_a_call_is_bound_to_the_signature(workspace, parameters, arguments, expected):
    engine = f"class Pool:\n def free(self, {parameters}): ..."
    adapter = f"from motor.core import Pool\ndef f(p: Pool, blocks, force): p.free({arguments})"
    assert kinds(workspace.ours(engine, adapter)) == expected


@given(
    st.sampled_from(["", "a, b", "a, b=1", "a, /, b", "a, *, b", "a=1, *r, b=2", "a, *, c=1, **k"]),
    st.integers(0, 3),
    st.sets(st.sampled_from("abc")),
)
def test_a_call_is_refused_exactly_when_python_refuses_it(parameters, count, keywords):
    node = cst.parse_expression(f"lambda {parameters}: 0")
    call = Arguments((None,) * count, tuple(keywords), unpacks=False)
    try:
        inspect.signature(eval(f"lambda {parameters}: 0")).bind(
            *range(count), **dict.fromkeys(keywords)
        )
    except TypeError:
        assert list(call_mismatches(call, Signature.of(node.params)))
    else:
        assert not list(call_mismatches(call, Signature.of(node.params)))


RECORDS = """
import dataclasses
from dataclasses import KW_ONLY, field
from typing import ClassVar, NamedTuple, dataclass_transform

@dataclass_transform()
def config(cls): ...

@dataclasses.dataclass
class Base:
    size: int
    shared: ClassVar[int]
    derived: int = field(init=False)

@config
class Spec(Base):
    heads: list = field(default_factory=list)
    _: KW_ONLY
    dtype: str = "half"

class Pair(NamedTuple):
    left: int
    right: int

class Bare: ...

class Tools:
    @staticmethod
    def plain(x): ...
    @classmethod
    def make(cls, x): ...
    def method(self, x): ...
"""


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("Spec(1, [], dtype='x')", []),
        ("Spec()", ["parameter required"]),
        ("Spec(1, [], 'x')", ["parameter removed"]),
        ("Spec(1, derived=2)", ["parameter removed"]),
        ("Pair(1, 2)._asdict()", []),
        ("Pair(1)", ["parameter required"]),
        ("Bare(1)", ["parameter removed"]),
        ("Tools.plain(1), Tools().plain(1), Tools.make(1), Tools.method(Tools(), 1)", []),
        ("Tools.method(1)", ["parameter required"]),
    ],
)
def test_constructors_and_receivers(workspace, call, expected):
    adapter = f"from motor.core import Bare, Pair, Spec, Tools\n{call}"
    assert kinds(workspace.ours(RECORDS, adapter)) == expected


def test_super_init_is_a_call(workspace):
    adapter = """
    from motor.core import Base
    class Mine(Base):
        def __init__(self, config): super().__init__(config)
    """
    report = workspace.ours("class Base:\n def __init__(self, config, role): ...", adapter)
    assert kinds(report) == ["parameter required"]


@pytest.mark.parametrize(
    ("use", "expected"),
    [("flush()", ["became async"]), ("await flush()", []), ("asyncio.create_task(flush())", [])],
)
def test_a_coroutine_function_has_to_be_awaited(workspace, use, expected):
    adapter = f"import asyncio\nfrom motor.core import flush\nasync def f(): {use}"
    assert kinds(workspace.ours("async def flush(): ...", adapter)) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("yield 1", []),
        ("sent = (yield)", []),
        ("'Empty pools yield nothing.'", ["became async"]),
        ("yielded = 0", ["became async"]),
        ("return [  # may yield\n]", ["became async"]),
        ("def inner(): yield", ["became async"]),
    ],
)
def test_only_a_yield_of_its_own_makes_it_a_generator(workspace, body, expected):
    report = workspace.ours(f"async def flush():\n {body}", "from motor.core import flush\nflush()")
    assert kinds(report) == expected
