"""The Python API of the store, which needs no engine."""
