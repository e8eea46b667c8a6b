"""Reads the settings that a release declares, and looks up how we class the new ones.

The classes (keyed, harmless and refused) are in `ucm_adapt.compat.settings`. Every field of a few
files is needed here, so those are parsed whole with `ast`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ucm_adapt.check.errors import SourceError, TargetError
from ucm_adapt.check.findings import UNCLASSED, NewSetting
from ucm_adapt.check.limits import Budget
from ucm_adapt.check.source.files import Sources, within
from ucm_adapt.check.source.outline import outline
from ucm_adapt.check.source.targets import Release
from ucm_adapt.compat.settings.table import Entry, Table, table_of

# Each engine declares its settings in these packages.
_PACKAGES = {
    "vllm": ("vllm.config",),
    "sglang": ("sglang.srt.server_args", "sglang.srt.arg_groups.fields"),
}
_GROUP_MARK = "_NS_PATH"
_UNIONS = ("Optional", "Union")
_ANNOTATED = ("A", "Annotated")
_NO_FIELDS = ("ClassVar", "InitVar")
_COPIES = ("list", "tuple", "set", "frozenset", "sorted", "get_args")


class _Field(NamedTuple):
    """One annotated field of a configuration class. `group` is the class or SGLang's namespace."""

    group: str
    name: str
    module: str
    node: ast.AnnAssign


def new_settings(old: Release, new: Release) -> tuple[NewSetting, ...]:
    """Return the settings of `new` that have no class, and then the others that `old` lacks."""
    if new.engine not in _PACKAGES:  # A hardware plugin uses its engine's settings.
        return ()
    table = table_of(new.engine)
    before = declared(old, table)
    found = []
    for entry in declared(new, table):
        if (rule := table.rules.get(entry)) is None:
            found.append(NewSetting(*entry, UNCLASSED))
        elif entry not in before:
            found.append(NewSetting(*entry, rule.treatment.value, rule.reason))
    return tuple(sorted(found, key=lambda setting: setting.treatment != UNCLASSED))


def declared(release: Release, table: Table) -> list[Entry]:
    """Return each setting that needs a class, or each of its values if the source lists them.

    A group that the table covers and the release lacks gives the entry `Group.*`, because its
    settings have probably moved.
    """
    reader = _Reader(release.sources)
    modules = {m for m in release.sources if any(within(m, p) for p in _PACKAGES[release.engine])}
    modules |= {other for module in modules for other in reader.imported_groups(module)}
    classed = {entry.setting for entry in table.rules}
    entries: list[Entry] = []
    groups = set()
    for field in (field for module in sorted(modules) for field in reader.fields(module)):
        groups.add(field.group)
        # vLLM has a class for each group, whereas SGLang's groups share one list of flags.
        name = f"{field.group}.{field.name}" if table.groups else field.name
        if table.covers(field.group) or name in classed:
            values = [] if _is_derived(field.node) else reader.values(field)
            entries += [Entry(name, value) for value in values] or [Entry(name)]
    entries += [Entry(f"{group}.*") for group in table.groups if group not in groups]
    return list(dict.fromkeys(entries)) or [Entry("*")]


class _Reader:
    """Reads configuration fields, and the values that their annotations allow."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._trees: dict[str, ast.Module] = {}
        self._budget = Budget()

    def imported_groups(self, module: str) -> Iterator[str]:
        """Yield the imported modules that hold a group: SGLang keeps some beside a model's code."""
        for node in _top_level(self._tree(module).body):
            if isinstance(node, ast.ImportFrom):
                file = self._sources.get(origin := self._origin(node, module))
                if file is not None and _GROUP_MARK.encode() in file.data:
                    yield origin

    def fields(self, module: str) -> Iterator[_Field]:
        for cls in self._tree(module).body:
            if not isinstance(cls, ast.ClassDef):
                continue
            path = next(_assigned(cls.body, _GROUP_MARK), None)
            for node in cls.body:
                match node:
                    case ast.AnnAssign(ast.Name(name), hint) if _base_name(hint) not in _NO_FIELDS:
                        marks = (c.args[0] for c in _metadata(hint) if _base_name(c) == "NS")
                        group = path or next(marks, None)
                        if isinstance(group, ast.Constant):
                            yield _Field(str(group.value), name, module, node)
                        elif module.startswith("vllm."):
                            yield _Field(cls.name, name, module, node)

    def values(self, field: _Field) -> list[str]:
        """Return a field's `choices=`, or else the values that its annotation lists."""
        hint, module = field.node.annotation, field.module
        choices = [k.value for call in _metadata(hint) for k in call.keywords if k.arg == "choices"]
        try:
            with self._budget.for_one_module():
                listed = [value for node in choices for value in self._items(node, module)]
                return listed or list(self._literals(hint, module))
        except SourceError as error:
            path = self._sources[module].path
            raise TargetError(
                f"cannot read the values of {field.name} in {path}: {error}"
            ) from None

    def _literals(self, hint: ast.expr, module: str) -> Iterator[str]:
        """Yield the values that an annotation allows through Literal types and enumerations."""
        match hint:
            case ast.Subscript(slice=inner) if _base_name(hint) == "Literal":
                yield from self._items(inner, module)
            case ast.Subscript(slice=ast.Tuple([first, *_])) if _base_name(hint) in _ANNOTATED:
                yield from self._literals(first, module)
            case ast.Subscript(slice=inner) if _base_name(hint) in _UNIONS:
                yield from self._literals(inner, module)
            case ast.Tuple(parts):
                yield from (value for part in parts for value in self._literals(part, module))
            case ast.BinOp(left, _, right):
                yield from self._literals(ast.Tuple([left, right]), module)
            case ast.Constant(str(text)):  # This is a quoted annotation.
                for name in text.split("|"):
                    yield from self._literals(ast.Name(name.strip()), module)
            case ast.Name(name):
                for origin, node in self._definitions(name, module):
                    if isinstance(node, ast.ClassDef):
                        yield from _members(node)
                    else:
                        yield from self._literals(node, origin)

    def _items(self, node: ast.expr, module: str) -> Iterator[str]:
        """Yield a collection's constants. A part that is computed is shown as `<its code>`."""
        match node:
            case ast.Constant(value):
                yield from [] if value is None else [str(value)]
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts) | ast.Dict(parts):
                yield from (v for part in parts if part for v in self._items(part, module))
            case ast.BinOp(left, _, right):
                yield from self._items(ast.Tuple([left, right]), module)
            case ast.Starred(inner) | ast.Subscript(ast.Name("Literal"), inner):
                yield from self._items(inner, module)
            case ast.Call(ast.Name(function), [inner]) if function in _COPIES:
                yield from self._items(inner, module)
            case ast.Name(name) if found := list(self._definitions(name, module)):
                for origin, each in found:
                    if isinstance(each, ast.ClassDef):
                        yield from _members(each)
                    else:
                        yield from self._items(each, origin)
            case _:
                yield f"<{ast.unparse(node)}>"

    def _definitions(self, name: str, module: str) -> Iterator[tuple[str, ast.expr | ast.ClassDef]]:
        """Yield every definition of a name, through imports. TYPE_CHECKING can give it two."""
        body = list(_top_level(self._tree(module).body))
        self._budget.spend(len(body))
        yield from ((module, value) for value in _assigned(body, name))
        for node in body:
            if isinstance(node, ast.ClassDef) and node.name == name:
                yield module, node
            elif isinstance(node, ast.ImportFrom):
                origin = self._origin(node, module)
                for alias in node.names:
                    if (alias.asname or alias.name) == name and origin in self._sources:
                        yield from self._definitions(alias.name, origin)

    def _origin(self, node: ast.ImportFrom, module: str) -> str:
        parts = module.split(".") + ["__init__"] * self._sources[module].is_package
        return ".".join(
            [*(parts[: -node.level] if node.level else ()), *filter(None, [node.module])]
        )

    def _tree(self, module: str) -> ast.Module:
        if module not in self._trees:
            file = self._sources[module]
            try:
                outline(file.path, file.text)  # This refuses a source that exceeds the limits.
                self._trees[module] = ast.parse(file.text)
            except (SourceError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
                raise TargetError(f"cannot read the settings in {file.path}: {error}") from error
        return self._trees[module]


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield from _top_level(node.body + node.orelse) if isinstance(node, ast.If) else [node]


def _assigned(body: list[ast.stmt], name: str) -> Iterator[ast.expr]:
    for node in body:
        match node:
            case (
                ast.Assign([ast.Name(target)], value)
                | ast.AnnAssign(ast.Name(target), _, ast.expr() as value)
                | ast.AugAssign(ast.Name(target), _, value)
            ) if target == name:
                yield value


def _members(cls: ast.ClassDef) -> Iterator[str]:
    if any(_base_name(base).endswith("Enum") for base in cls.bases):
        for node in cls.body:
            match node:
                case ast.Assign([ast.Name(name)]) if not name.startswith("_"):
                    yield name


def _base_name(node: ast.expr) -> str:
    """Return `Literal` for `typing.Literal["a"]`, and `field` for `field(init=False)`."""
    match node:
        case ast.Subscript(inner) | ast.Call(inner):
            return _base_name(inner)
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
    return ""


def _metadata(hint: ast.expr) -> list[ast.Call]:
    """Return the calls in an annotation such as `Annotated[int, Arg(…), NS("model")]`."""
    match hint:
        case ast.Subscript(slice=ast.Tuple([_, *rest])) if _base_name(hint) in _ANNOTATED:
            return [node for node in rest if isinstance(node, ast.Call)]
    return []


def _is_derived(node: ast.AnnAssign) -> bool:
    """Return whether the engine computes the field, so that no user can set it."""
    keywords = node.value.keywords if isinstance(node.value, ast.Call) else []
    return any(ast.unparse(keyword) == "init=False" for keyword in keywords)
