"""Decides what to look up, load and save. It imports no engine, so it is tested without one.

Start with `planner.py`. `Planner` hears what vLLM does with each request, and passes that on to
the one class that owns each part of the request's state:

    Lookups, in load/    how much of the prompt is stored
    Loads, in load/      which blocks the workers fill, and who waits for whom
    Saves, in save/      which chunks are pinned, saved and unpinned

`search/` finds one prompt in the tiers for `Lookups`, and `rates/` measures whether storage keeps
up with the engine. The modules beside `planner.py` hold the types that all of those share.
"""
