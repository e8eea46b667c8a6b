"""The rule for imports: each module and name that is imported from the engine must exist."""

from __future__ import annotations

from ucm_adapt.check.findings import Role
from ucm_adapt.check.resolve.names.definitions import Import, Module
from ucm_adapt.check.resolve.names.program import External, Missing
from ucm_adapt.check.rules.context import RuleContext
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.source.files import within


def check_import(context: RuleContext, binding: Import) -> None:
    """Check one imported name. An import from elsewhere is only recorded as a reference."""
    program = context.program
    if not within(binding.source, program.engine):
        if not binding.typing_only:
            _add_references(context, binding)
        return
    name = binding.attribute or ""
    context.statement = binding.statement
    source, found = program.module(binding.source), program.follow_import(binding)
    if isinstance(source, Module):
        context.use(source, Role.NAMES)
    if isinstance(found, Missing):
        # If the whole module is gone, the symbol keeps the name so that its move can be found.
        symbol = f"{found.symbol}:{name}" if isinstance(source, Missing) and name else found.symbol
        if binding.typing_only:
            context.report(found.kind, symbol, found.detail, name, "under TYPE_CHECKING")
        else:
            context.report(found.kind, symbol, found.detail, name, context.if_guarded(Guard.IMPORT))
    elif not isinstance(found, External):
        context.use(found, Role.NAMES, name)


def _add_references(context: RuleContext, binding: Import) -> None:
    """Record the modules that the import runs: `from a.b import c` runs `a.b`, and `a.b.c`."""
    parts = f"{binding.source}.{binding.attribute}".split(".")
    for count in range(2, len(parts) + 1):
        context.add_reference(".".join(parts[:count]))
    # After `from a import b as c`, no later use would refer to `b` by that name.
    if binding.attribute not in (None, binding.name):
        context.add_reference(binding.attribute or "")
