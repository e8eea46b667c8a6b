"""The connector's worker side, which is the code that touches a vLLM worker's objects.

`side` is the entry point. `kv_cache` describes vLLM's KV tensors to the store, with the help of
`specs`, `tensors` and `contents`. `identity` says which model the worker has, with the help of
`weights`, `experts` and `lora`. The loads and saves themselves are in
`ucm_adapt.vllm.transfer`.
"""
