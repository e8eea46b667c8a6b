"""The connector's scheduler side. It reads vLLM's objects, and leaves decisions to `planner`.

Start with `side.py`. The other modules each deal with one part of vLLM's scheduler.
"""
