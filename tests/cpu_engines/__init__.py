"""Runs the engines' official wheels without a GPU.

docs/development.md says how that works, and what it cannot show.
"""
