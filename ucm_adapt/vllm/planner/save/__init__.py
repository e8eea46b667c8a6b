"""Plans which chunks are pinned, saved and unpinned. Start with `saves.py`."""
