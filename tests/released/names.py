"""Checks the released names and the table of aliases. Each engine's suite checks its own part."""

import importlib
import inspect
import re
from pathlib import Path

from ucm_adapt.aliases import table

_OTHER_ENGINES_CODE = {
    "vllm": ("ucm_adapt.sglang", "ucm_adapt.patches.hicache"),
    "sglang": ("ucm_adapt.vllm", "ucm_adapt.patches"),
}


def missing_names(engine):
    """Each released name that can no longer be had from its released module."""
    _, *lines = Path(__file__).with_name("names.txt").read_text().splitlines()
    return [
        f"{path}:{name}"
        for path, *names in map(str.split, lines)
        if (module := _import(path, engine))
        for name in names
        if not hasattr(module, name)
    ]


def missing_public_names(engine):
    """Each name that docs/api.md lists and its module lacks."""
    manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    rows = re.findall(r"^\| `(ucm_adapt[\w.]*)` \| (.*?) \|", manual, re.MULTILINE)
    assert rows
    return [
        f"{path}:{name}"
        for path, names in rows
        if (module := _import(path, engine))
        for name in re.findall(r"`(\w+)`", names)
        if not hasattr(module, name)
    ]


def dangling_aliases(engine):
    """Each old attribute or keyword whose new name has itself been changed since."""
    dangling = []
    for path, cls, new in _entries(table.MEMBERS, engine):
        new = new.partition(".")[0]
        is_declared = hasattr(cls, new) or new in inspect.get_annotations(cls)
        sources = (inspect.getsource(base) for base in cls.__mro__[:-1])
        if not is_declared and not any(re.search(rf"self\.{new}\b", each) for each in sources):
            dangling.append(f"{path}.{new}")
    for path, function, new in _entries(table.KEYWORDS, engine):
        if new not in inspect.signature(function).parameters:
            dangling.append(f"{path}({new})")
    return dangling


def _entries(section, engine):
    for path, owners in section.items():
        if module := _import(f"ucm_adapt.{path}", engine):
            for dotted, renames in owners.items():
                owner = module
                for name in dotted.split("."):
                    owner = getattr(owner, name)
                for new in renames.values():
                    yield f"{path}:{dotted}", owner, new


def _import(path, engine):
    """None for a module that needs the other engine."""
    is_own_patch = engine == "sglang" and path == "ucm_adapt.patches.hicache"
    if path.startswith(_OTHER_ENGINES_CODE[engine]) and not is_own_patch:
        return None
    return importlib.import_module(path)
