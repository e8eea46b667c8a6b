"""Classifies each of an engine's settings as refused, keyed or harmless.

vllm.toml and sglang.toml are the tables, `table` reads them, and `launch` applies one to a launch.
docs/engine-settings.md explains the three classes.
"""
