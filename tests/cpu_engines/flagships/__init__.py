"""Tiny random models of the flagship families. Each module lists its own in `KINDS`.

A CPU cannot give them a reference answer from transformers, which lacks some of these families and
does not quantise their KV. So a test compares a hit with the same engine's uncached run.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Flagship:
    """How to make a kind of model, and what vLLM needs in order to run it."""

    write: Callable  # `write(directory, **sizes)` saves its configuration and weights.
    llm_args: Mapping = field(default_factory=dict)


def flagship(kind):
    """Returns the `Flagship` of that kind, or None if no module lists it."""
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        kinds = vars(importlib.import_module(module.name)).get("KINDS", {})
        if kind in kinds:
            return kinds[kind]
    return None


def llm_args_of(kind):
    """The arguments that vLLM's `LLM` needs for any kind of test model."""
    found = flagship(kind)
    return dict(found.llm_args) if found else {}
