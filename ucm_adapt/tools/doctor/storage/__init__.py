"""Diagnostics of the store's directories and of the mounts that hold them."""
