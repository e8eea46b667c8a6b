"""The rules, which decide whether each use of the engine would fail on this release.

`walk` visits the checked code, and `uses` sends what the evaluator meets there to `attributes`,
`calls` and `operations`. The walk itself calls `imports`, `patches` and `subclasses` for whole
statements. Every rule records its findings in a `context`. `matrix` checks that the compatibility
matrix matches our code, and `plugins` holds what spares a third-party plugin false alarms.
"""
