"""Decides what to look up, load and save. It imports no engine, so it is tested without one."""
