"""Tests that need only torch, transformers and pytest. They run on the CPU unless given `--gpu`.

`python -m tests.gpu` builds the package, and runs them and the copy benchmark.
"""
