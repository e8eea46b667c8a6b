"""What each of a model's layers keeps in vLLM's KV cache.

`record` defines `Layer`, and imports no engine. `specs` fills one in for each layer from what vLLM
declares, and `managers` says which kind of layer each of vLLM's cache managers stands for. A model
is never recognised by its name or by its layers' names, so a new one made of known kinds works.
"""
