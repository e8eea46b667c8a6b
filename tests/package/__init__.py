"""Builds and installs the package: `nox -s package`."""
