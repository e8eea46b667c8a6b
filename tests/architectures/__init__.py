"""The sweep over every decoder architecture. docs/architectures.md has its method and results."""
