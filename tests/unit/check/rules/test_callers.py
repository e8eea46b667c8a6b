"""An override or a constructor is broken only if a call in the engine can reach it."""

import pytest

from tests.unit.check.synthetic import finding_lines

HOOKS = """
import socket
class Base:
    def hook(self, a, new=None): ...
class Other:
    def hook(self, a, more): ...
class Owner:
    def __init__(self):
        self.base = make()
def make() -> Base | None: ...
"""
OVERRIDE = "from motor.core import Base\nclass Mine(Base):\n def hook(self, a): ..."
UNRELATED = "class Stranger:\n def hook(self, a, new): ...\n"


@pytest.mark.parametrize(
    ("caller", "breaks"),
    [
        ("def f(c: Base): c.hook(1, 2)", True),
        ("def f(o: Owner): o.base.hook(1, 2)", True),
        ("def f(c, new): c.hook(1, new)", True),
        (UNRELATED + "def f(c: Base): c.hook(1, new=2)", True),
        ("def f(c): c.hook(1, 2)", False),
        ("def f(c: Other, new): c.hook(1, new)", False),
        ("def f(c: socket.socket): c.hook(1, new=2)", False),
        (UNRELATED + "def f(c): c.hook(1, new=2)", False),
        ("class Sibling(Base):\n def f(self): self.hook(1, 2), super().hook(1, 2)", False),
    ],
)
def test_a_call_counts_by_its_receiver_or_else_by_its_arguments_name(workspace, caller, breaks):
    found = finding_lines(workspace.ours(HOOKS + caller, OVERRIDE))
    assert found == (["broken: override mismatch: Base.hook"] if breaks else [])


def with_factory(call, annotation="type[Kind]"):
    return {
        "core.py": "class Base:\n def __init__(self, config, role=None, extra=None): ...",
        "kinds.py": "from motor.core import Base\nKind = Base",
        "factory.py": "from motor.kinds import Base, Kind\n"
        f"def find() -> {annotation}: ...\ndef create(config):\n chosen = find()\n return {call}",
    }


def subclass(parameters):
    return f"from motor.core import Base\nclass Mine(Base):\n def __init__(self, {parameters}): ..."


@pytest.mark.parametrize("how", ["ours", "plugin"])
@pytest.mark.parametrize(
    ("parameters", "call", "breaks"),
    [
        ("config, role", "chosen(config, 1, extra=1)", True),
        ("config, role", "chosen(config, 1, 2)", True),
        ("config, **options", "find()(config, 1)", True),
        ("config, role, extra, mine", "chosen(config, 1, 2)", True),
        ("config, role", "chosen(config, 1)", False),
        ("settings, part", "chosen(config, 1)", False),
        ("config, role", "Base(config, 1, extra=1)", False),
    ],
)
def test_a_constructor_takes_what_the_engines_factory_passes(
    workspace, how, parameters, call, breaks
):
    found = finding_lines(getattr(workspace, how)(with_factory(call), subclass(parameters)))
    assert found == (["broken: override mismatch: Base.__init__"] if breaks else [])


def test_a_constructor_may_differ_unless_the_engine_calls_it(workspace):
    call, code = "chosen(config, 1, 2)", subclass("size")
    assert not workspace.plugin(with_factory(call), code).fits
    assert workspace.plugin(with_factory(call), f"{code}\nMine(1)").fits
    assert workspace.plugin(with_factory(call, "type[int]"), code).fits
