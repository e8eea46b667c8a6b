"""The members of base classes whose source is not read, such as `typing.NamedTuple`.

If a class has an external base whose members are not all known, an attribute that cannot be found
is `undecided` and not `broken`.
"""

from __future__ import annotations

import dis
import functools
import importlib
import inspect
import re

# Python, dataclasses and pydantic add these attributes to a class.
GENERATED = re.compile(r"__(dict|module|annotations|match_args|dataclass_\w+|pydantic_\w+)__")

# The members of these bases are few, and are listed in full.
_LISTED_BASES = {
    "typing.Protocol": (),
    "typing.TypedDict": tuple(dir(dict)),
    "typing.NamedTuple": (*dir(tuple), "_asdict", "_field_defaults", "_fields", "_replace"),
    "msgspec.Struct": ("__struct_config__", "__struct_defaults__", "__struct_fields__"),
}
_STATIC_MODULES = ("abc", "builtins", "collections", "collections.abc", "enum", "typing")
_SAFE_TO_IMPORT = (*_STATIC_MODULES, "argparse", "logging", "queue", "threading")

# A torch module gains attributes as it runs, but it gains no special methods.
_TORCH_MODULES = ("torch.nn.Module", "torch.nn.modules.Module", "torch.nn.modules.module.Module")
_TORCH_MODULE_MEMBERS = """
    __call__ _apply _buffers _compiled_call_impl _forward_hooks _forward_pre_hooks _modules
    _non_persistent_buffers_set _parameters add_module apply bfloat16 buffers children compile cpu
    cuda double eval extra_repr float get_buffer get_parameter get_submodule half load_state_dict
    modules named_buffers named_children named_modules named_parameters parameters register_buffer
    register_forward_hook register_forward_pre_hook register_module register_parameter
    requires_grad_ set_submodule state_dict to to_empty train training type zero_grad
"""


def lists_all_members(base: str) -> bool:
    """Return whether `members` gives every attribute of the base."""
    return base in _LISTED_BASES or base.rpartition(".")[0] in _STATIC_MODULES


def lists_special_methods(base: str) -> bool:
    """Return whether `members` gives every special method of the base, such as `__len__`."""
    return lists_all_members(base) or base in _TORCH_MODULES


@functools.cache
def members(base: str) -> frozenset[str]:
    """Return a base's known attributes, except those that `object` has.

    A class from the standard library is imported and inspected, and the attributes that its
    `__init__` assigns are read from the bytecode.
    """
    module, _, name = base.rpartition(".")
    if base in _TORCH_MODULES:
        return frozenset(_TORCH_MODULE_MEMBERS.split())
    if base in _LISTED_BASES or module not in _SAFE_TO_IMPORT:
        return frozenset(_LISTED_BASES.get(base, ()))
    cls = getattr(importlib.import_module(module), name, None)
    names: set[str] = set()
    for ancestor in getattr(getattr(cls, "__origin__", cls), "__mro__", ())[:-1]:
        names.update(vars(ancestor))
        if inspect.isfunction(constructor := vars(ancestor).get("__init__")):
            instructions = dis.get_instructions(constructor)
            names.update(each.argval for each in instructions if each.opname == "STORE_ATTR")
    return frozenset(names)
