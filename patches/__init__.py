"""One file per semantic module. `compat_matrix.toml` says which releases need each patch.

These files load before the engine's modules do, so they import those for annotations only.
"""
