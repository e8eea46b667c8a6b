"""The project's speed targets, and the code that measures them. See docs/performance.md.

`nox -s bench` runs the parts `store`, `engine`, `mount`, `scale` and `hicache`. Each has
`add_arguments` and `measure`, which yields `results.Row`s, and `page` writes those into the manual.
`fleet` is such a part too, but needs a trace. `sparse` has a page of its own.
`check_cost`, `gpu_copy` and `policy` are separate scripts.

A peer is another KV store that we compare with: upstream UCM's, or the one in vLLM.
"""
