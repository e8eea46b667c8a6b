"""The connector's scheduler side. It touches vLLM's objects, and leaves decisions to `planner`."""
