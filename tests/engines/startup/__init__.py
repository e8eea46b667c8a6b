"""The checks that refuse a launch, and the table of vLLM's settings that they read."""
