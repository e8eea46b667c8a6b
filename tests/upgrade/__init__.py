"""Servers of the last release beside today's, on one store. `nox -s upgrade` runs these."""
