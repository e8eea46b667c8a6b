"""Tests on a real engine: `nox -s engines`. They run in the environments of tests/cpu_engines."""
