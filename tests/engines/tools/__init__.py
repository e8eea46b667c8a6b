"""The commands of `ucm-adapt` that need vLLM or torch."""
