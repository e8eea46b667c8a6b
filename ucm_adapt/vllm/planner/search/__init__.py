"""Finds the stored prefix of one prompt. Start with `prefix_lookup.py`."""
