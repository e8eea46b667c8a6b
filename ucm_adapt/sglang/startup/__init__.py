"""Checks that a launch can be cached correctly, and opens each rank's store.

The checks run twice. With the patches, `preflight` runs those that it can before the weights load,
so that a refused launch ends quickly. `rank` runs all of them when SGLang builds the backend.
"""
