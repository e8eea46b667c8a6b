"""Function signatures, and the comparison of a call or an override with a signature."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import libcst as cst

from ucm_adapt.check.findings import Kind

Mismatch = tuple[Kind, str]


@dataclass(frozen=True)
class Parameter:
    """One named parameter of a function, which is not `*args` or `**kwargs`."""

    name: str
    required: bool
    by_position: bool = True
    by_keyword: bool = True
    annotation: cst.BaseExpression | None = field(default=None, compare=False)
    default: cst.BaseExpression | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Signature:
    """A function's parameters. `star` and `star_star` are the names of `*args` and `**kwargs`."""

    parameters: tuple[Parameter, ...] = ()
    star: str | None = None
    star_star: str | None = None

    @classmethod
    def of(cls, node: cst.Parameters) -> Signature:
        groups = (
            (node.posonly_params, True, False),
            (node.params, True, True),
            (node.kwonly_params, False, True),
        )
        parameters = (
            Parameter(
                p.name.value,
                not p.default,
                by_position,
                by_keyword,
                p.annotation.annotation if p.annotation else None,
                p.default,
            )
            for group, by_position, by_keyword in groups
            for p in group
        )
        star = node.star_arg.name.value if isinstance(node.star_arg, cst.Param) else None
        return cls(tuple(parameters), star, node.star_kwarg.name.value if node.star_kwarg else None)

    @property
    def positional(self) -> list[Parameter]:
        return [p for p in self.parameters if p.by_position]

    @property
    def names(self) -> list[str]:
        return [p.name for p in self.parameters] + [n for n in (self.star, self.star_star) if n]

    def get(self, name: str) -> Parameter | None:
        return next((p for p in self.parameters if p.name == name), None)

    def takes_keyword(self, name: str) -> bool:
        parameter = self.get(name)
        return bool(self.star_star or (parameter and parameter.by_keyword))

    def bound(self) -> Signature:
        """Return the signature without `self` or `cls`."""
        return replace(self, parameters=self.parameters[1:]) if self.positional else self

    def __str__(self) -> str:
        def show(group: Sequence[Parameter]) -> list[str]:
            return [p.name if p.required else f"{p.name}=..." for p in group]

        keyword_only = show([p for p in self.parameters if not p.by_position])
        star = [f"*{self.star or ''}"] if self.star or keyword_only else []
        star_star = [f"**{self.star_star}"] if self.star_star else []
        parts = show(self.positional) + star + keyword_only + star_star
        return f"({', '.join(parts if len(parts) <= 12 else [*parts[:10], '...'])})"


@dataclass(frozen=True)
class Arguments:
    """The shape of a call.

    A positional argument is recorded by the name of its variable, so `f(self._size, 1, key=2)` has
    the positional arguments ("size", None) and the keywords ("key",).
    """

    positional: tuple[str | None, ...]
    keywords: tuple[str, ...]
    unpacks: bool  # The call has `*args` or `**kwargs`, which may supply any parameter.

    @classmethod
    def of(cls, call: cst.Call) -> Arguments:
        positional: list[str | None] = []
        for argument in call.args:
            if argument.star or argument.keyword:
                break
            value = argument.value
            value = value.attr if isinstance(value, cst.Attribute) else value
            positional.append(value.value.lstrip("_") if isinstance(value, cst.Name) else None)
        keywords = tuple(a.keyword.value for a in call.args if a.keyword)
        return cls(tuple(positional), keywords, any(a.star for a in call.args))


def call_mismatches(call: Arguments, callee: Signature) -> Iterator[Mismatch]:
    """Yield each reason why Python would reject the call, or would bind it wrongly."""
    slots = [p.name for p in callee.positional]
    filled = slots[: len(call.positional)]
    if len(call.positional) > len(slots) and not callee.star:
        count = len(call.positional)
        yield Kind.PARAMETER_REMOVED, f"gets {count} by position, but takes {callee}"
    # The check sees one release, and so no earlier order of the parameters. The name of an
    # argument's variable is the only evidence of where it was meant to go.
    for given, slot in zip(call.positional, slots, strict=False):
        if given in slots and given != slot and not _in_place(given, call, slots):
            yield Kind.PARAMETER_REORDERED, f"gets `{given}` in the place of `{slot}`: {callee}"
            return
    unfilled = [p for p in callee.parameters if p.name not in (*filled, *call.keywords)]
    missing = [p.name for p in unfilled if p.required and not call.unpacks]
    unknown = [keyword for keyword in call.keywords if not callee.takes_keyword(keyword)]
    for keyword in call.keywords:
        if keyword in unknown:
            if len(missing) == len(unknown) == 1:
                yield Kind.PARAMETER_RENAMED, f"`{keyword}` is probably `{missing.pop()}` now"
            else:
                yield Kind.PARAMETER_REMOVED, f"has no keyword `{keyword}`: it takes {callee}"
        elif keyword in filled:
            yield Kind.PARAMETER_REORDERED, f"gets `{keyword}` twice: it takes {callee}"
    for name in missing:
        yield Kind.PARAMETER_REQUIRED, f"needs `{name}`, which is not passed: it takes {callee}"


def accepts(callee: Signature, call: Arguments) -> bool:
    """Return whether Python would bind the call, whatever its variables are named."""
    unnamed = replace(call, positional=(None,) * len(call.positional))
    return not any(call_mismatches(unnamed, callee))


def misbinds(ours: Signature, base: Signature, call: Arguments) -> bool:
    """Return whether an argument meant for one of the base's parameters goes to another of ours."""
    placed = zip(call.positional, ours.positional, base.positional, strict=False)
    return any(
        own.name != theirs.name and (base.get(own.name) or ours.get(theirs.name))
        for _, own, theirs in placed
    )


def may_be_a_coincidence(call: Arguments, callee: Signature) -> bool:
    """Return whether a single misplaced argument name may be chance and not a reordering.

    In the call `f(other.size, count)` of `f(limit, size)`, the first argument is named like the
    second parameter, but that parameter gets an argument too.
    """
    slots = [p.name for p in callee.positional]
    pairs = zip(call.positional, slots, strict=False)
    misplaced = [given for given, slot in pairs if given in slots and given != slot]
    filled = slots[: len(call.positional)]
    return len(misplaced) == 1 and misplaced[0] in filled and accepts(callee, call)


def override_mismatches(ours: Signature, base: Signature) -> Iterator[Mismatch]:
    """Yield each way in which an override rejects or misbinds the base's required arguments.

    An optional parameter that the override lacks matters only if the engine passes it. `unaccepted`
    lists such parameters, and `Callers.rejected_call` looks for the calls.
    """
    both = f"the base takes {base} and the override {ours}"
    our_slots, base_slots = ours.positional, base.positional
    for own, theirs in zip(our_slots, base_slots, strict=False):
        if own.name == theirs.name or not (own.by_keyword and theirs.by_keyword):
            continue
        if len(our_slots) != len(base_slots) and not (ours.star or base.get(own.name)):
            yield Kind.OVERRIDE_MISMATCH, both
            return
        if base.get(own.name) or ours.get(theirs.name):
            yield Kind.PARAMETER_REORDERED, both
            return
        yield Kind.PARAMETER_RENAMED, f"`{own.name}` is `{theirs.name}` in the base"
    if any(p.required for p in unaccepted(ours, base)):
        yield Kind.OVERRIDE_MISMATCH, both
    surplus = [*our_slots[len(base_slots) :], *(p for p in ours.parameters if not p.by_position)]
    for own in surplus:
        if own.required and not (base.get(own.name) or (base.star and own.by_position)):
            yield Kind.PARAMETER_REMOVED, f"nothing passes `{own.name}`: {both}"


def unaccepted(ours: Signature, base: Signature) -> list[Parameter]:
    """Return the base's parameters that the override cannot receive."""
    by_position = [] if ours.star else base.positional[len(ours.positional) :]
    by_keyword = [p for p in base.parameters if not p.by_position]
    return [p for p in by_position if p.required or not ours.takes_keyword(p.name)] + [
        p for p in by_keyword if not ours.takes_keyword(p.name)
    ]


def _in_place(name: str, call: Arguments, slots: list[str]) -> bool:
    """Return whether parameter `name` gets an argument of that name, as in `f(new.size, size)`."""
    index = slots.index(name)
    return name in call.keywords or call.positional[index : index + 1] == (name,)
