"""Edits that mutate a release's sources. They use `ast`, so they share no parser with the check."""

import ast
import copy
import dataclasses
import functools
import re
import textwrap

from ucm_adapt.check.source.files import SourceFile, within

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

parsed = functools.lru_cache(maxsize=64)(ast.parse)


def with_module(release, module, text, path=None):
    file = SourceFile(path or release.sources[module].path, text.encode)
    return dataclasses.replace(release, sources=release.sources | {module: file})


def node_of(release, symbol):
    """Return the class or function that a symbol names, or None for a module or a variable."""
    module, _, path = symbol.partition(":")
    node = parsed(release.sources[module].text)
    for name in path.split("."):
        named = [n for n in _scope(node) if isinstance(n, (ast.ClassDef, *FUNCTIONS))]
        named = [n for n in named if n.name == name]
        named = [n for n in named if not {"overload", "setter"} & decorators(n)]
        if not named:
            return None
        node = named[0]
    return node


def decorators(node):
    return {ast.unparse(d).rpartition(".")[2] for d in node.decorator_list}


def renamed(release, symbol):
    module, _, path = symbol.partition(":")
    if not path:
        sources = {
            name.replace(module, f"{module}_renamed", 1) if within(name, module) else name: file
            for name, file in release.sources.items()
        }
        return dataclasses.replace(release, sources=sources)
    owner, _, name = path.rpartition(".")
    lines = release.sources[module].text.split("\n")
    span = _span(node_of(release, f"{module}:{owner}")) if owner else slice(None)
    lines[span] = [re.sub(rf"\b{name}\b", f"{name}_renamed", line) for line in lines[span]]
    return with_module(release, module, "\n".join(lines))


def edited(release, symbols, edit):
    """Apply `edit` to a copy of each symbol's node. It may change the node or return another."""
    nodes = {symbol: node_of(release, symbol) for symbol in symbols}
    for symbol in sorted(nodes, key=lambda symbol: -nodes[symbol].lineno):
        module, node = symbol.partition(":")[0], nodes[symbol]
        changed = copy.deepcopy(node)
        code = ast.unparse(ast.fix_missing_locations(edit(changed) or changed))
        lines = release.sources[module].text.split("\n")
        lines[_span(node)] = [textwrap.indent(code, " " * node.col_offset)]
        release = with_module(release, module, "\n".join(lines))
    return release


def reformatted(release, module):
    """Rewrite a module's comments, wrapping and quotes, and add comments that look like code."""
    code = ast.unparse(parsed(release.sources[module].text))
    code = re.sub(r"(?m)^( *)(?=(def|class) \w+\(.*\).*:$)", r"\n# def gone(:\n\1", code)
    return with_module(release, module, f"# it's (not closed\n{code}\n")


def moved_with_re_export(release, module):
    file = release.sources[module]
    names = set()
    for node in _scope(parsed(file.text)):
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    path = file.path.replace(".py", "_moved.py")
    release = with_module(release, f"{module}_moved", file.text, path)
    return with_module(release, module, f"from {module}_moved import {', '.join(sorted(names))}")


def add_required_parameter(function):
    function.args.args.insert(
        len(function.args.args) - len(function.args.defaults), ast.arg("added")
    )


def add_optional_positional(function):
    function.args.args.append(ast.arg("added"))
    function.args.defaults.append(ast.Constant(None))


def add_optional_keyword(function):
    function.args.kwonlyargs.append(ast.arg("added"))
    function.args.kw_defaults.append(ast.Constant(None))


def rename_parameter(function, name):
    next(a for a in ast.walk(function.args) if getattr(a, "arg", "") == name).arg += "_renamed"


def remove_parameter(function, name):
    args = function.args
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    kept = [pair for pair in zip(args.args, defaults, strict=True) if pair[0].arg != name]
    args.args, args.defaults = [a for a, _ in kept], [d for _, d in kept if d]
    kept = [p for p in zip(args.kwonlyargs, args.kw_defaults, strict=True) if p[0].arg != name]
    args.kwonlyargs, args.kw_defaults = [a for a, _ in kept], [d for _, d in kept]


def swap_parameters(function, one, other):
    for argument in function.args.args:
        argument.arg = {one: other, other: one}.get(argument.arg, argument.arg)


def make_async(function):
    return ast.AsyncFunctionDef(**vars(function))


def make_sync(function):
    return ast.FunctionDef(**vars(function))


def make_property(function):
    function.decorator_list = [ast.Name("property")]
    function.args = ast.parse("def f(self): ...").body[0].args


def make_method(function):
    function.decorator_list = []


def add_abstract_method(cls):
    cls.body += ast.parse("@abstractmethod\ndef added(self): ...").body


def _span(node):
    first = min([node.lineno, *(d.lineno for d in node.decorator_list)])
    return slice(first - 1, node.end_lineno)


def _scope(node):
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield from _scope(child)
