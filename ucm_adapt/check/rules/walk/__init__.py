"""The walk over the checked code, which decides where and in what order the rules run.

`walker` follows definitions and control flow, `statements` handles every other statement, and
`parameters` gives a function's parameters their types. The walk reports no finding of its own,
apart from a statement that cannot be read.
"""
