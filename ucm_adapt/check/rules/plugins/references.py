"""How a plugin's own code reaches its modules and functions, and what it passes to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ucm_adapt.check.resolve.names.definitions import Function
from ucm_adapt.check.resolve.types.values import (
    Claim,
    Collection,
    Instance,
    Row,
    Table,
    Value,
    options,
)

Place = tuple[str, ...]  # a module, then the names of the classes and functions inside it


class Traffic:
    """Filled as the modules are walked, so it answers only once all of them have been."""

    def __init__(self) -> None:
        self._ungated: dict[str, set[Place]] = defaultdict(set)
        self._gated: set[str] = set()
        self._passed: dict[tuple[Function, str], list[Value]] = defaultdict(list)
        self._dormant: set[str] | None = None

    def mention(self, name: str, place: Place, gated: bool) -> None:
        """Mentions go by bare name, so a namesake's keep a function awake."""
        if gated:
            self._gated.add(name)
        elif name not in place:
            self._ungated[name].add(place)

    def argument(self, function: Function, parameter: str, value: Value) -> None:
        self._passed[function, parameter].append(value)

    def is_dormant(self, place: Place) -> bool:
        """Whether only code for other releases leads there."""
        if self._dormant is None:
            self._dormant = self._find_dormant()
        return not self._dormant.isdisjoint(place)

    def passed(self, claim: Claim) -> Iterator[Value]:
        """What the plugin's calls are known to pass, followed back through its other parameters."""
        queue, seen = [claim], set()
        for each in queue:
            if each in seen:
                continue
            seen.add(each)
            for value in self._passed.get((each.function, each.name), ()):
                for step in each.way:
                    value = step(value)
                for option in options(value):
                    if isinstance(option, Instance) and option.parameter:
                        queue.append(option.parameter)
                    elif isinstance(option, (Instance, Collection, Table, Row)):
                        yield option

    def _find_dormant(self) -> set[str]:
        awake = {name: len(places) for name, places in self._ungated.items()}
        mentioned, around = defaultdict(list), defaultdict(set)
        for name, places in self._ungated.items():
            for place in places:
                mentioned[place].append(name)
                for part in place:
                    around[part].add(place)
        queue = list(self._gated - awake.keys())
        for name in queue:
            for place in around[name]:
                for other in mentioned.pop(place, ()):
                    awake[other] -= 1
                    if not awake[other]:
                        queue.append(other)
        return set(queue)
