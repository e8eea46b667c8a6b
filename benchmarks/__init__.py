"""The project's speed targets, and what measures them. docs/performance.md has the method."""
