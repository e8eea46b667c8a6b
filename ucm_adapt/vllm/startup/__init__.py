"""Checks a vLLM launch: which connectors it names, and whether we can cache its model and flags."""
