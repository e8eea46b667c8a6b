"""A persistent, shared KV cache for inference engines.

Every engine process imports this package through its plugin entry point, so it imports nothing.
"""
