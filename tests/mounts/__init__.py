"""The connector on a real FUSE mount that is slow, hangs or goes. `nox -s mounts` runs this."""
