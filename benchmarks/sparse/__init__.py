"""What sparse attention costs in answers, and saves in time. docs/sparse.md has the method."""
