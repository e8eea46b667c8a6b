"""Diagnostics of the software: the installed engines, the settings and the environment."""
