"""The connector on a real mount that is slow or hangs: `nox -s mounts`. It needs FUSE."""
