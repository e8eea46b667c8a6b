"""Checks that a launch can be cached correctly, and opens each rank's store.

Most checks run twice. With the patches, `preflight` runs those that it can before the weights load,
so that a refused launch ends quickly. `rank` runs them again when SGLang builds the backend. The
check of HiCache's flags and the one in `unused_backend` need the patches, and run only with them.
"""
