"""Finds KV that this server's weights would not compute, so that we save none of it.

Start with `tracker.py`.
"""
