"""Real servers on separate networks. `nox -s mooncake` runs this."""
