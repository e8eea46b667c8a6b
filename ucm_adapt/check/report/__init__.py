"""Prints the results in `findings`: `render` has the formats, and `summary` shortens a diff.

This package does not import libcst, so the command line and the start-up gate can import it
cheaply.
"""
