"""Checks a vLLM launch: which connectors it names, and whether we can cache its model and flags.

The rules are in `support`, `outputs`, `engine_settings` and `other_connectors`. The connector
applies them when it is built, and `preflight` applies them earlier, before any weights load.
"""
