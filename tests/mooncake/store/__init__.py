"""Stores on a cluster on loopback, with no engine."""
