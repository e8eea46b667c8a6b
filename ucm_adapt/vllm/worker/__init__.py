"""The connector's worker side, which is the code that touches a vLLM worker's objects.

`side` is the entry point. `kv_cache` describes vLLM's KV tensors to the store, with the help of
`tensors`, `contents` and `hooks`. `identity` says which model the worker has, with the help of
`weights`, `experts` and `lora`, and `kv_formats` says how its pages are encoded. The loads and
saves themselves are in `ucm_adapt.vllm.transfer`.
"""
