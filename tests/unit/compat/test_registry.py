"""How patches are applied and removed, tested on a toy engine."""

import importlib
import itertools
import sys

import pytest
import wrapt

from ucm_adapt.compat.patch import patch
from ucm_adapt.compat.registry import PatchModule
from ucm_adapt.errors import CompatibilityError

SOURCE = """
def function(a, b=2, *, c=3): return a, b, c

class Base:
    def inherited(self, a, b=2, *, c=3): return a, b, c

class Thing(Base):
    constant = 1
    def method(self, a, b=2, *, c=3): return a, b, c
    @classmethod
    def of_class(cls, a, b=2, *, c=3): return a, b, c
    @staticmethod
    def static(a, b=2, *, c=3): return a, b, c
"""
_numbers = itertools.count()


@pytest.fixture
def toys(tmp_path, monkeypatch):
    """The names of two modules that have yet to be imported."""
    names = [f"toy_{next(_numbers)}" for _ in range(2)]
    for name in names:
        (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield names
    for name in names:
        sys.modules.pop(name, None)


def doubling(target):
    """Returns a patch that doubles the target's argument `b`."""

    @patch(target)
    def double_b(wrapped, b):
        return wrapped(b=2 * b)

    return double_b


@pytest.mark.parametrize(
    ("attribute", "call"),
    [
        ("function", lambda toy: toy.function),
        ("Thing.method", lambda toy: toy.Thing().method),
        ("Thing.method", lambda toy: lambda *a, **k: toy.Thing.method(toy.Thing(), *a, **k)),
        ("Thing.inherited", lambda toy: toy.Thing().inherited),
        ("Thing.of_class", lambda toy: toy.Thing.of_class),
        ("Thing.of_class", lambda toy: toy.Thing().of_class),
        ("Thing.static", lambda toy: toy.Thing().static),
    ],
)
def test_a_patch_gets_its_arguments_however_they_are_passed(toys, attribute, call):
    toy = importlib.import_module(toys[0])
    before = dict(vars(toy)), dict(vars(toy.Thing))
    module = PatchModule("m", [doubling(f"{toys[0]}:{attribute}")])
    module.apply()
    assert [call(toy)(1), call(toy)(1, 5), call(toy)(b=5, a=1, c=0)] == [
        (1, 4, 3),
        (1, 10, 3),
        (1, 10, 0),
    ]
    assert toy.Base().inherited(1) == (1, 2, 3)
    module.remove()
    assert call(toy)(1) == (1, 2, 3) and (vars(toy), vars(toy.Thing)) == before


def test_a_patch_can_ask_for_self(toys):
    module = PatchModule("m", [patch(f"{toys[0]}:Thing.method")(lambda wrapped, self: self)])
    module.apply()
    thing = importlib.import_module(toys[0]).Thing()
    assert thing.method(1) is thing


@pytest.mark.parametrize("steps", sorted(set(itertools.permutations("IAARR", 4))), ids="".join)
def test_import_apply_and_remove_work_in_any_order(toys, steps):
    module = PatchModule("m", [doubling(f"{toys[0]}:function")])
    actions = {"I": lambda: importlib.import_module(toys[0]), "A": module.apply, "R": module.remove}
    for step in steps:
        actions[step]()
    applied = "".join(steps).replace("I", "").endswith("A")
    assert module.applied is applied
    assert actions["I"]().function(1) == (1, 4 if applied else 2, 3)


@pytest.mark.parametrize("imported_first", [True, False])
@pytest.mark.parametrize(
    ("attribute", "function", "message"),
    [
        ("Thing.gone", lambda wrapped: None, "Thing.gone does not exist"),
        ("Thing.constant", lambda wrapped: None, "is not a function"),
        ("function", lambda wrapped, d: None, r"needs the argument 'd', but .* takes \(a, b, c\)"),
    ],
)
def test_a_module_applies_whole_or_not_at_all(toys, imported_first, attribute, function, message):
    first, second = toys
    module = PatchModule(
        "m", [doubling(f"{first}:function"), patch(f"{second}:{attribute}")(function)]
    )
    toy = importlib.import_module(first)
    if imported_first:
        importlib.import_module(second)
    with pytest.raises(CompatibilityError, match=f"module m does not fit: .*{message}"):
        module.apply()
        importlib.import_module(second)
    assert not module.applied and toy.function(1) == (1, 2, 3)


def test_removal_keeps_a_wrapper_that_someone_put_around_ours(toys):
    toy = importlib.import_module(toys[0])
    module = PatchModule("m", [doubling(f"{toys[0]}:function")])
    module.apply()
    wrapt.wrap_function_wrapper(toy, "function", lambda f, _, args, kwargs: [f(*args, **kwargs)])
    module.remove()
    assert toy.function(1) == [(1, 2, 3)]
