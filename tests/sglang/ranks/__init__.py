"""Launches whose ranks hold different parts of the KV, or serve different requests."""
