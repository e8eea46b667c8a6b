"""How we treat each of an engine's settings. docs/engine-settings.md explains the classes."""
