"""Type inference: what is known about the value of each definition and expression.

`values` is the type system. `annotations` turns an annotation into a value, and `inference` gives
the value of a variable or a function's result. `evaluator` does so for an expression at one point
in the control flow, and tells an `observer` of each use that it meets. It is built from `frame`,
`calls`, `containers` and `narrowing`, and `patterns` applies it to a `case`.

`operations`, `access` and `callers` answer the rules' questions about values. `reachability` and
`version_tests` decide which branches of a plugin run on this release, and `flags` does the same for
our own code.
"""
