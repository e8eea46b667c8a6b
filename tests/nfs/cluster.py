"""The kernel's NFS server, its exports, and its clients, all inside the guest."""

import collections
import contextlib
import itertools
import os
import re
import subprocess
from pathlib import Path

# The options that docs/operations.md recommends.
RECOMMENDED = "lookupcache=positive"
EXPORTS = Path("/run/exports")
# The user and the group that the server makes of a client's root.
NOBODY = 65534

_numbers = itertools.count(1)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command} failed: {done.stderr}"


def start_server():
    # Ten seconds is the shortest time that the server can give clients to reclaim their state.
    run("rpc.nfsd", "--grace-time=10", "--lease-time=10", 8)


@contextlib.contextmanager
def server_down():
    """Stops the server for a while. That closes its sockets, and drops its clients' state."""
    run("rpc.nfsd", 0)
    try:
        yield
    finally:
        start_server()


def close_cached_files():
    """The server keeps a file open for a few seconds after its last use, even if it is removed."""
    run("exportfs", "-f")


@contextlib.contextmanager
def export(megabytes, whole_seconds=False):
    """Exports a new ext4 file system, and yields its path on the server.

    The export has the usual options: writes are synchronous, and root becomes `nobody`. With
    `whole_seconds`, the inodes are too small for fractions of a second in their times.
    """
    number = next(_numbers)
    image, path = Path(f"/run/disk-{number}"), EXPORTS / str(number)
    path.mkdir(parents=True)
    inodes = ["-I", 128 if whole_seconds else 256, "-i", 8192]
    run(
        "mkfs.ext4",
        "-q",
        "-b",
        4096,
        "-m",
        0,
        "-O",
        "^has_journal",
        *inodes,
        image,
        f"{megabytes}M",
    )
    run("mount", "-o", "loop,discard", image, path)
    run("exportfs", "-o", f"rw,sync,no_subtree_check,fsid={number}", f"127.0.0.0/8:{path}")
    yield path
    run("exportfs", "-u", f"127.0.0.0/8:{path}")
    run("umount", "--lazy", path)
    image.unlink()


class Client:
    """A mount of `directory` that shares no cache and no connection with any other.

    The kernel shares those between mounts of one server address. NFS 4 also joins the mounts that
    give the server the same host name. So each client has an address and a name of its own.
    """

    def __init__(self, directory, version, options=RECOMMENDED):
        self._number = next(_numbers)
        path = directory if version == "3" else "/" / directory.relative_to(EXPORTS)
        self._source = f"127.1.{self._number // 256}.{self._number % 256}:{path}"
        self._options = f"vers={version},{options}"
        self.path = Path(f"/run/clients/{self._number}")
        self.path.mkdir(parents=True)
        self.mount()

    def mount(self):
        mount = f"mount -t nfs -o {self._options} {self._source} {self.path}"
        run("unshare", "--uts", "sh", "-c", f"hostname client-{self._number} && {mount}")

    def unmount(self):
        if os.path.ismount(self.path):
            run("umount", "--lazy", self.path)

    def statistics(self):
        """This mount's section of /proc/self/mountstats."""
        sections = Path("/proc/self/mountstats").read_text().split("device ")
        (section,) = (each for each in sections if f" mounted on {self.path} " in each)
        return section

    def calls(self):
        """The number of RPCs that this mount has made, by operation."""
        operations = self.statistics().partition("per-op statistics")[2]
        return collections.Counter(
            {name: int(count) for name, count in re.findall(r"(\w+): (\d+)", operations)}
        )

    def bytes_moved(self):
        """The bytes that programs have read and written, through the page cache and past it."""
        counts = re.search(r"bytes:\s+(\d+) (\d+) (\d+) (\d+)", self.statistics()).groups()
        names = ("buffered reads", "buffered writes", "direct reads", "direct writes")
        return dict(zip(names, map(int, counts), strict=True))
