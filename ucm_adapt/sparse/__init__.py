"""Chooses the KV blocks that a decode step attends to. docs/sparse.md is the manual.

The package works on plain tensors and imports no engine; `ucm_adapt.vllm.sparse` connects it to
vLLM. `config` has to be importable without torch, so this file imports nothing.
"""
