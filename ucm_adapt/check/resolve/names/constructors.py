"""Finds the signature of a class's constructor, whether it is written out or generated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst
from libcst.helpers import get_full_name_for_node

from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Variable
from ucm_adapt.check.resolve.names.program import External, Program
from ucm_adapt.check.resolve.names.signatures import Parameter, Signature

_WITHOUT_CONSTRUCTOR = {"abc.ABC", "builtins.object", "typing.Generic", "typing.Protocol"}


def constructor(
    program: Program, cls: Class, inherited: bool = False
) -> tuple[Definition, Signature] | None:
    """Return the constructor's definition and signature, or None if its source is not read.

    The definition of a generated constructor is the class. `inherited` skips `cls` itself, as
    `super().__init__` does.
    """
    for ancestor in program.mro(cls)[inherited:]:
        if isinstance(ancestor, Class):
            for method in (*reversed(ancestor.lookup("__init__")), *ancestor.lookup("__new__")):
                if isinstance(method, Function):
                    return method, method.signature.bound()
            if program.is_dataclass_like(ancestor):
                return program.engine_base(ancestor) or ancestor, _generated(program, ancestor)
        elif not (isinstance(ancestor, External) and ancestor.name in _WITHOUT_CONSTRUCTOR):
            return None
    return program.engine_base(cls) or cls, Signature()


def named_tuple_fields(program: Program, cls: Class) -> list[Variable]:
    """Return the fields of a named tuple, or an empty list for any other class."""
    for ancestor in program.mro_classes(cls):
        if program.mro(ancestor)[1:2] == [External("typing.NamedTuple")]:
            members = (
                d for statement in ancestor.statements for d in ancestor.defined_by(statement)
            )
            return [d for d in members if isinstance(d, Variable) and d.annotation]
    return []


def is_ordered(program: Program, cls: Class) -> bool:
    """Return whether `<` is generated for the class, as by `@dataclass(order=True)`."""
    return any(_class_options(each).get("order") == "True" for each in program.mro_classes(cls))


def _class_options(cls: Class) -> dict[str, str]:
    calls = [d.node for d in cls.statement.decorators if isinstance(d.node, cst.Call)]
    return _options([*cls.node.keywords, *(a for call in calls for a in call.args)])


def _generated(program: Program, cls: Class) -> Signature:
    """Build the signature that `@dataclass` would generate from the fields of the whole MRO."""
    fields: dict[str, Parameter | None] = {}
    for ancestor in filter(program.is_dataclass_like, reversed(program.mro_classes(cls))):
        fields.update(_fields(ancestor))
    parameters = sorted(filter(None, fields.values()), key=lambda p: not p.by_position)
    return Signature(tuple(parameters))


def _fields(cls: Class) -> Iterator[tuple[str, Parameter | None]]:
    keyword_only = _class_options(cls).get("kw_only") == "True"
    for statement in cls.statements:
        for variable in cls.defined_by(statement):
            if not isinstance(variable, Variable) or variable.annotation is None:
                continue
            marker = _last_name(variable.annotation)
            if marker == "KW_ONLY":
                keyword_only = True
            elif marker != "ClassVar":
                yield variable.name, _parameter(variable, keyword_only)


def _parameter(field: Variable, keyword_only: bool) -> Parameter | None:
    """Return the constructor's parameter for a field, or None for `field(init=False)`."""
    value = field.value
    if not (isinstance(value, cst.Call) and _last_name(value) in ("field", "Field")):
        return Parameter(field.name, value is None, not keyword_only)
    options = _options(value.args)
    if options.get("init") == "False":
        return None
    has_default = "default" in options or "default_factory" in options
    has_default |= any(not a.keyword and not isinstance(a.value, cst.Ellipsis) for a in value.args)
    keyword_only = options.get("kw_only", str(keyword_only)) == "True"
    return Parameter(field.name, not has_default, not keyword_only)


def _options(arguments: Sequence[cst.Arg]) -> dict[str, str]:
    return {a.keyword.value: _last_name(a.value) for a in arguments if a.keyword}


def _last_name(node: cst.BaseExpression) -> str:
    return (get_full_name_for_node(node) or "").rpartition(".")[2]
