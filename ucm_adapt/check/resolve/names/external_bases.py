"""What is known about base classes that are neither ours nor the engine's."""

from __future__ import annotations

import dis
import functools
import importlib
import inspect
import re

# Python, dataclasses and pydantic add these to a class.
GENERATED = re.compile(r"__(dict|module|annotations|match_args|dataclass_\w+|pydantic_\w+)__")

# Bases whose own members are few and known. With any other, absence is undecided.
_PLAIN_BASES = {
    "typing.Protocol": (),
    "typing.TypedDict": tuple(dir(dict)),
    "typing.NamedTuple": (*dir(tuple), "_asdict", "_field_defaults", "_fields", "_replace"),
    "msgspec.Struct": ("__struct_config__", "__struct_defaults__", "__struct_fields__"),
}
_PLAIN_MODULES = ("abc", "builtins", "collections", "collections.abc", "enum", "typing")
_SAFE_TO_IMPORT = (*_PLAIN_MODULES, "argparse", "logging", "queue", "threading")

# A module gains further attributes as it runs, but no further special methods.
_TORCH_MODULES = ("torch.nn.Module", "torch.nn.modules.Module", "torch.nn.modules.module.Module")
_OF_TORCH_MODULES = """
    __call__ _apply _buffers _compiled_call_impl _forward_hooks _forward_pre_hooks _modules
    _non_persistent_buffers_set _parameters add_module apply bfloat16 buffers children compile cpu
    cuda double eval extra_repr float get_buffer get_parameter get_submodule half load_state_dict
    modules named_buffers named_children named_modules named_parameters parameters register_buffer
    register_forward_hook register_forward_pre_hook register_module register_parameter
    requires_grad_ set_submodule state_dict to to_empty train training type zero_grad
"""


def is_plain(base: str) -> bool:
    """Whether `members` has all of its attributes."""
    return base in _PLAIN_BASES or base.rpartition(".")[0] in _PLAIN_MODULES


def is_known(base: str) -> bool:
    """Whether `members` has all of its special methods."""
    return is_plain(base) or base in _TORCH_MODULES


@functools.cache
def members(base: str) -> frozenset[str]:
    """Its attributes, with those that its constructor sets, but for those of every object."""
    module, _, name = base.rpartition(".")
    if base in _TORCH_MODULES:
        return frozenset(_OF_TORCH_MODULES.split())
    if base in _PLAIN_BASES or module not in _SAFE_TO_IMPORT:
        return frozenset(_PLAIN_BASES.get(base, ()))
    cls = getattr(importlib.import_module(module), name, None)
    names: set[str] = set()
    for ancestor in getattr(getattr(cls, "__origin__", cls), "__mro__", ())[:-1]:
        names.update(vars(ancestor))
        if inspect.isfunction(constructor := vars(ancestor).get("__init__")):
            steps = dis.get_instructions(constructor)
            names.update(step.argval for step in steps if step.opname == "STORE_ATTR")
    return frozenset(names)
