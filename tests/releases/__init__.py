"""Tests of the check on the sources of real releases. They need no engine, and cache each wheel."""
