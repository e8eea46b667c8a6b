"""Connects the sparse attention of `ucm_adapt.sparse` to vLLM.

`connector` is what `UCMConnector` calls, and `events` is what patches/sparse_hooks.py calls. In
each step, `scheduler` says which requests decode, and `worker` narrows their block tables.
"""
