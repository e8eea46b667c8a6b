"""Each kind of model and each of vLLM's features, on a real `LLM` in the test's process."""
