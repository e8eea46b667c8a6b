"""The connector's worker side. It reads vLLM's tensors and model, and leaves I/O to `transfer`."""
