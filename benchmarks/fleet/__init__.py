"""Simulates a server under a production trace, with a modelled GPU and modelled storage."""
