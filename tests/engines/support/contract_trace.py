"""Records the engine attributes that our code really touches, to compare with the derived contract.

Each `owner.name` in the adapter and the patches is recompiled to report its owner first. A test
uses `recording`. For a whole run, server processes included, load this file as a plugin:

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
    path: str
    first_line: int  # of the statement
    last_line: int
    name: str
    owner: str


class Instrumenter(ast.NodeTransformer):
    def __init__(self, path):
        self._path = os.path.relpath(path, ROOT)
        self._lines = (0, 0)

    def visit(self, node):
        if isinstance(node, (ast.pattern, ast.arg)):  # these cannot hold a call, or are not run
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
    """Appends each new touch to a file at once, since servers are killed rather than stopped."""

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
    # Code that is loaded meanwhile stays instrumented, so it has to find a hook afterwards too.
    vars(builtins).setdefault(HOOK, lambda owner, *_: owner)
    get_code = SourceFileLoader.get_code

    def load(loader, name):
        return _compiled(loader.path) if loader.path.startswith(WATCHED) else get_code(loader, name)

    gc.unfreeze()  # the engine freezes its heap at start-up, which hides it from `get_objects`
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
    lines = (
        line for file in Path(directory).glob("*.jsonl") for line in file.read_text().splitlines()
    )
    return {Access(*json.loads(line)) for line in lines}


def outside_the_contract(accessed, uses):
    """The touches for which the contract has no use of that name in that same statement."""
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
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _key(code):
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_freevars
