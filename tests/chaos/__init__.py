"""A real server under every fault at once. `nox -s chaos` runs it."""
