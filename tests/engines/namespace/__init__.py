"""What goes into a vLLM server's namespace and keys, so that different KV is never shared."""
