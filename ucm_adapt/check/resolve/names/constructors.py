"""The signature with which a class is called, written or generated from its fields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst
from libcst.helpers import get_full_name_for_node

from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Variable
from ucm_adapt.check.resolve.names.program import Foreign, Program
from ucm_adapt.check.resolve.names.signatures import Parameter, Signature

_WITHOUT_CONSTRUCTOR = {"abc.ABC", "builtins.object", "typing.Generic", "typing.Protocol"}


def constructor(
    program: Program, cls: Class, inherited: bool = False
) -> tuple[Definition, Signature] | None:
    """The constructor and what defines it, or None if that is outside the sources."""
    for ancestor in program.ancestry(cls)[inherited:]:
        if isinstance(ancestor, Class):
            for method in (*reversed(ancestor.lookup("__init__")), *ancestor.lookup("__new__")):
                if isinstance(method, Function):
                    return method, method.signature.bound()
            if program.is_record(ancestor):
                return program.engine_base(ancestor) or ancestor, _generated(program, ancestor)
        elif not (isinstance(ancestor, Foreign) and ancestor.name in _WITHOUT_CONSTRUCTOR):
            return None
    return program.engine_base(cls) or cls, Signature()


def tuple_fields(program: Program, cls: Class) -> list[Variable]:
    """The fields of a named tuple. Any other class has none."""
    for ancestor in program.classes(cls):
        if program.ancestry(ancestor)[1:2] == [Foreign("typing.NamedTuple")]:
            members = (
                d for statement in ancestor.statements for d in ancestor.defined_by(statement)
            )
            return [d for d in members if isinstance(d, Variable) and d.annotation]
    return []


def is_ordered(program: Program, cls: Class) -> bool:
    """Whether comparisons are generated from its fields."""
    return any(_class_options(each).get("order") == "True" for each in program.classes(cls))


def _class_options(cls: Class) -> dict[str, str]:
    calls = [d.node for d in cls.statement.decorators if isinstance(d.node, cst.Call)]
    return _options([*cls.node.keywords, *(a for call in calls for a in call.args)])


def _generated(program: Program, cls: Class) -> Signature:
    fields: dict[str, Parameter | None] = {}
    for ancestor in filter(program.is_record, reversed(program.classes(cls))):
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
