"""What spares a third-party plugin false alarms. None of it changes a finding in our own code.

A plugin often supports several releases at once, and replaces parts of the engine. A finding is
suppressed, and so becomes a note, if the use cannot fail on this release:

- `guards` recognises exception handlers, feature tests and version tests around the use.
- `references` finds the functions and modules that only guarded code reaches.
- `monkey_patches` finds what the plugin sets on the engine at run time.
- `suppressions` decides whether an object may have more than its declared type.
- `overrides` decides whether the engine ever calls an override whose signature differs.
"""
