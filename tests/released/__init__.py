"""What the last release offered, which has to keep working. docs/api.md states the promise."""
