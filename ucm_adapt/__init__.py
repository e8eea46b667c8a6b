"""A persistent, shared KV cache for inference engines. docs/architecture.md is the code's map.

Every engine process imports this package through its plugin entry point, so it imports nothing but
the table of old names.
"""

from ucm_adapt import aliases

aliases.install()
