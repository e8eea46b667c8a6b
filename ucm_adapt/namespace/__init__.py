"""What the vLLM and SGLang adapters both do to choose a server's namespace."""
