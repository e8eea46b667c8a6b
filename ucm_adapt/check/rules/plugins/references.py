"""Records how a plugin's code refers to its own functions and modules, and what it passes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ucm_adapt.check.resolve.names.definitions import Function
from ucm_adapt.check.resolve.types.values import (
    CollectionValue,
    Instance,
    MappingValue,
    ParameterPath,
    TupleValue,
    Value,
    union_items,
)

# This is a module's name, followed by those of the nested classes and functions.
ScopePath = tuple[str, ...]


class ReferenceGraph:
    """The references between a plugin's scopes, and the arguments of its internal calls.

    The graph is filled during the walk, so it can be queried only after the last module.
    """

    def __init__(self) -> None:
        self._unguarded: dict[str, set[ScopePath]] = defaultdict(set)
        self._guarded: set[str] = set()
        self._arguments: dict[tuple[Function, str], list[Value]] = defaultdict(list)
        self._unreachable: set[str] | None = None

    def add_reference(self, name: str, scope_path: ScopePath, guarded: bool) -> None:
        """Record a reference to `name`. It is `guarded` if it is in code for another release.

        References are matched by bare name, so a function stays reachable if another of the same
        name is used. A recursive reference does not count.
        """
        if guarded:
            self._guarded.add(name)
        elif name not in scope_path:
            self._unguarded[name].add(scope_path)

    def add_argument(self, function: Function, parameter: str, value: Value) -> None:
        self._arguments[function, parameter].append(value)

    def is_unreachable(self, scope_path: ScopePath) -> bool:
        """Return whether only code for other releases leads to the scope."""
        if self._unreachable is None:
            self._unreachable = self._find_unreachable()
        return not self._unreachable.isdisjoint(scope_path)

    def arguments_for(self, path: ParameterPath) -> Iterator[Value]:
        """Yield the values that the plugin's calls are known to pass for a parameter.

        If a call passes on a parameter of its own function, that one is followed in turn.
        """
        queue, seen = [path], set()
        for each in queue:
            if each in seen:
                continue
            seen.add(each)
            for value in self._arguments.get((each.function, each.name), ()):
                for step in each.steps:
                    value = step(value)
                for option in union_items(value):
                    if isinstance(option, Instance) and option.parameter:
                        queue.append(option.parameter)
                    elif isinstance(option, (Instance, CollectionValue, MappingValue, TupleValue)):
                        yield option

    def _find_unreachable(self) -> set[str]:
        """Return the names that only guarded code refers to, directly or indirectly.

        This works like reference counting. When a name's last reference goes, so do the references
        from the scopes inside it.
        """
        live_references = {name: len(scope_paths) for name, scope_paths in self._unguarded.items()}
        referenced_in, paths_through = defaultdict(list), defaultdict(set)
        for name, scope_paths in self._unguarded.items():
            for scope_path in scope_paths:
                referenced_in[scope_path].append(name)
                for part in scope_path:
                    paths_through[part].add(scope_path)
        queue = list(self._guarded - live_references.keys())
        for name in queue:
            for scope_path in paths_through[name]:
                for other in referenced_in.pop(scope_path, ()):
                    live_references[other] -= 1
                    if not live_references[other]:
                        queue.append(other)
        return set(queue)
