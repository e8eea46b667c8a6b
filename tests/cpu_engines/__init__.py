"""Runs the engines' official wheels without a GPU. docs/development.md says how, and its limits."""
