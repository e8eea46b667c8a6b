"""Restarts vLLM on a tiny model of every decoder architecture, and checks the hits that follow.

docs/architectures.md has the method and the results.
"""
