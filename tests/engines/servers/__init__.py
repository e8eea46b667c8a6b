"""Real `vllm serve` processes, which the tests reach over HTTP."""
