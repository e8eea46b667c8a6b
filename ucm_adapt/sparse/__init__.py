"""Chooses the KV blocks that a decode step attends to, on plain tensors. See docs/sparse.md.

Only `config` is free of torch, so this file imports nothing.
"""
