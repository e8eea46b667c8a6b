"""`ucm-adapt replay`: the hit ratio that a trace of requests would have at each cache capacity.

`reader` parses the trace, `curves` runs the eviction policies over it, and `plot` draws the result.
"""
