"""Stores on a Mooncake cluster on the loopback interface, with no engine."""
