"""Reads what the adapter needs to know of the running SGLang, in the same form on every release.

`launch` reads the flags, `engine_settings` judges them by the table of SGLang's settings, `ranks`
reads the process group, `pools` and `layout` describe the host pools to the store, `trees` reads
the radix tree, and `operations` finds the prefetch or backup that a storage thread works on.
"""
