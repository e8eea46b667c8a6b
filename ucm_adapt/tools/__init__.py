"""The code behind the `ucm-adapt` commands that operators run. No engine process imports it."""
