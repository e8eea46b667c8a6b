"""Stands in for the compiled kernels, which need a GPU or its driver even to be imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ucm_adapt.tools.doctor.model.simulation.steps import leave_out, wrap


class StandIn(int):
    """Can be called, indexed, entered and subclassed, and does nothing.

    It is also the number 1, since constructors ask kernels for the sizes of their workspaces.
    """

    def __new__(cls, *args: object, **kwargs: object) -> StandIn:
        return super().__new__(cls, 1)

    def __getattr__(self, name: str) -> StandIn:
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn()

    def __call__(self, *args: object, **kwargs: object) -> StandIn:
        return StandIn()

    # `|` is for annotations, such as `Kernel | None`.
    __getitem__ = __setitem__ = __enter__ = __or__ = __ror__ = __call__

    def __exit__(self, *error: object) -> None:
        pass

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()


def replace_kernels(engine: str, packages: Collection[str]) -> None:
    """Replaces `packages`, the engine's compiled modules, their operators, and Triton's kernels."""
    sys.meta_path.insert(0, _Finder(engine, packages))

    def is_replaced(namespace: str) -> bool:
        # vLLM's compiled modules register their operators in `_C`, `_moe_C` and so on.
        return namespace in packages or "_C" in namespace

    def find_operator(wrapped: Callable[..., Any], namespace: Any, name: str) -> object:
        is_operator = is_replaced(namespace.name) and not name.startswith("__")
        return StandIn() if is_operator else wrapped(namespace, name)

    def register_fake(wrapped: Callable[..., Any], operator: object, *args: Any, **kw: Any) -> Any:
        is_missing = is_replaced(str(operator).partition("::")[0])
        return StandIn() if is_missing else wrapped(operator, *args, **kw)

    wrap("torch._ops:_OpNamespace.__getattr__", find_operator)
    wrap("torch.library:register_fake", register_fake)
    leave_out("triton.runtime.jit:JITFunction.run", "triton.runtime.autotuner:Autotuner.run")


class _Module(ModuleType):
    # Engines turn features off for an old release of a package.
    __version__ = "999.0.0"
    __file__ = __file__

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        # Only a real class can be named in an `except` clause.
        return type(name, (Exception,), {}) if "Error" in name else StandIn()


class _Finder(MetaPathFinder, Loader):
    def __init__(self, engine: str, packages: Collection[str]) -> None:
        self._engine = engine
        self._packages = packages

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        is_replaced = package in self._packages
        if package == self._engine and (real := PathFinder.find_spec(name, path)):
            is_replaced = isinstance(real.loader, ExtensionFileLoader)
        return ModuleSpec(name, self, is_package=True) if is_replaced else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
