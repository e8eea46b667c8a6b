"""Records which of vLLM's attributes our code accesses at run time.

The static check derives a *contract* from our source: the list of the engine's names that we use.
An access that is missing from the contract would go unchecked on a new release, so this trace looks
for such accesses.

The adapter and the patches are recompiled so that each `owner.name` becomes `hook(owner, "name",
...).name`. The hook records the access, and returns `owner`. A single test uses `recording`. To
trace a whole run, server processes included, load this file as a plugin:

    python -m pytest -p tests.engines.support.contract_trace tests/engines
"""

import ast
import builtins
import contextlib
import gc
import json
import os
import re
import tempfile
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple
from unittest import mock

ENGINE = "vllm"
ROOT = Path(__file__).resolve().parents[3]
WATCHED = (f"{ROOT}/ucm_adapt/{ENGINE}/", f"{ROOT}/patches/")
HOOK = "_contract_trace_touch"


class Access(NamedTuple):
    """A statement's use of the attribute `name` of the engine's class or module `owner`."""

    path: str
    first_line: int  # The lines are those of the enclosing statement.
    last_line: int
    name: str
    owner: str


class Instrumenter(ast.NodeTransformer):
    """Wraps the owner in each attribute access, `getattr`, `hasattr` and `setattr` in the hook."""

    def __init__(self, path):
        self._path = os.path.relpath(path, ROOT)
        self._lines = (0, 0)

    def visit(self, node):
        """Tracks the current statement's lines. For an `if` or a `def`, they are its header's."""
        # A pattern cannot hold a call, and an argument's annotation is never run.
        if isinstance(node, (ast.pattern, ast.arg)):
            return node
        outer = self._lines
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno
            self._lines = (node.lineno, last)
        annotation = getattr(node, "annotation", None)
        node = super().visit(node) if annotation is None else self._without_annotation(node)
        self._lines = outer
        return node

    def visit_Attribute(self, node):
        stores = isinstance(node.ctx, ast.Store)
        node.value = self._reported(self.visit(node.value), ast.Constant(node.attr), stores)
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            node.args[0] = self._reported(node.args[0], node.args[1], node.func.id == "setattr")
        return node

    def _without_annotation(self, node):
        node.target, node.value = self.visit(node.target), node.value and self.visit(node.value)
        return node

    def _reported(self, owner, name, stores):
        place = ast.Constant((self._path, *self._lines))
        call = ast.Call(ast.Name(HOOK, ast.Load()), [owner, name, place, ast.Constant(stores)], [])
        return ast.copy_location(call, owner)


class Recorder:
    """The hook. It appends each new access to a file at once, because tests kill their servers."""

    def __init__(self, directory):
        self._directory = directory
        self._seen = set()
        self._own_attributes = set()

    def __call__(self, owner, name, place, stores):
        kind = owner if isinstance(owner, (type, types.ModuleType)) else type(owner)
        if (kind, name, place) not in self._seen:
            self._seen.add((kind, name, place))
            if self._belongs_to_engine(kind, name, stores):
                with Path(self._directory, f"{os.getpid()}.jsonl").open("a") as file:
                    print(json.dumps(Access(*place, name, kind.__name__)), file=file)
        return owner

    def _belongs_to_engine(self, kind, name, stores):
        """Tells whether the engine defines the attribute, rather than our subclass or a library."""
        if name.startswith("__"):
            return False
        if isinstance(kind, types.ModuleType):
            return kind.__name__.partition(".")[0] == ENGINE
        if _package(kind) == "ucm_adapt" and stores:
            self._own_attributes.add((kind, name))
        declaring = [
            _package(cls)
            for cls in kind.__mro__
            if name in vars(cls) or name in vars(cls).get("__annotations__", ())
        ]
        if (kind, name) in self._own_attributes or declaring[:1] == ["ucm_adapt"]:
            return False
        return ENGINE in (declaring or map(_package, kind.__mro__))


@contextlib.contextmanager
def recording(directory):
    """Instruments the functions that exist already, and the modules that are imported later."""
    # A module that is imported during the recording stays instrumented, so it needs a hook that
    # does nothing afterwards.
    vars(builtins).setdefault(HOOK, lambda owner, *_: owner)
    get_code = SourceFileLoader.get_code

    def load(loader, name):
        return _compiled(loader.path) if loader.path.startswith(WATCHED) else get_code(loader, name)

    gc.unfreeze()  # vLLM freezes its heap at start-up, which hides it from `get_objects`.
    originals = {
        function: function.__code__
        for function in gc.get_objects()
        if type(function) is types.FunctionType
        and function.__code__.co_filename.startswith(WATCHED)
    }
    paths = {code.co_filename for code in originals.values()}
    replacements = {_key(code): code for path in paths for code in _nested(_compiled(path))}
    with (
        mock.patch.object(builtins, HOOK, Recorder(directory)),
        mock.patch.object(SourceFileLoader, "get_code", load),
    ):
        try:
            for function, code in originals.items():
                function.__code__ = replacements[_key(code)]
            yield
        finally:
            for function, code in originals.items():
                function.__code__ = code


def read_accesses(directory):
    """Returns the accesses that all processes have recorded in `directory`."""
    lines = (
        line for file in Path(directory).glob("*.jsonl") for line in file.read_text().splitlines()
    )
    return {Access(*json.loads(line)) for line in lines}


def outside_the_contract(accessed, uses):
    """Returns the accesses for which the contract has no use of that name in that statement."""
    places = {(use.path, use.line, re.split("[.:]", use.symbol)[-1]) for use in uses}
    return sorted(
        access
        for access in accessed
        if not any(
            (access.path, line, access.name) in places
            for line in range(access.first_line, access.last_line + 1)
        )
    )


def pytest_configure(config):
    """Starts recording in this process and, through a sitecustomize.py, in its children."""
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    directory = config.contract_trace = stack.enter_context(tempfile.TemporaryDirectory())
    Path(directory, "sitecustomize.py").write_text(
        f"import runpy\ntrace = runpy.run_path({__file__!r})\n"
        f"kept = trace['recording']({directory!r})\nkept.__enter__()\n"
    )
    path = os.pathsep.join(filter(None, [directory, os.environ.get("PYTHONPATH")]))
    stack.enter_context(mock.patch.dict(os.environ, PYTHONPATH=path))
    stack.enter_context(recording(directory))


def pytest_sessionfinish(session):
    """Fails the run if an access is missing from the contract, or if none was recorded."""
    from ucm_adapt.check import check_installed

    accessed = read_accesses(session.config.contract_trace)
    missed = outside_the_contract(accessed, check_installed(ENGINE).uses)
    print(f"\n{len(accessed)} uses of {ENGINE} ran, of which {len(missed)} are not in the contract")
    for access in missed:
        print(f"  {access.path}:{access.first_line}: {access.owner}.{access.name}")
    if missed or not accessed:
        session.exitstatus = session.exitstatus or 1


def _package(cls):
    return cls.__module__.partition(".")[0]


def _compiled(path):
    tree = Instrumenter(path).visit(ast.parse(Path(path).read_bytes()))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _nested(code):
    """Yields a code object and those of all the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _key(code):
    """Identifies a function's code in both its original and its instrumented form."""
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_freevars
