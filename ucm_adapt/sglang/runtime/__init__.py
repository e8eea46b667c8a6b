"""Reads what the adapter needs to know of the running SGLang, in the same form on every release.

`launch` reads the flags, `engine_settings` judges them by the table of SGLang's settings, `ranks`
reads the process group, and `pools` describes the host pools to the store.
"""
