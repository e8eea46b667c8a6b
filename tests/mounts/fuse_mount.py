"""A FUSE view of a directory that can delay or hang every operation, or cache its lookups."""

import contextlib
import multiprocessing
import os
import subprocess
import time

from tests.waiting import until

_STAT = ("st_mode", "st_size", "st_nlink", "st_uid", "st_gid")
_STATFS = ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail", "f_namemax")


def _serve(source, point, delay_s, cache_s):
    import mfusepy

    def operation(call):
        def delayed(self, path, *args):
            started = time.monotonic()
            while time.monotonic() - started < delay_s.value:
                time.sleep(0.01)
            result = call(source + (path or ""), *args)
            return 0 if result is None else result

        return delayed

    def getattr_(path, fh=None):
        status = os.lstat(path)
        return {name: getattr(status, name) for name in _STAT} | {"st_mtime": status.st_mtime_ns}

    calls = {
        "getattr": getattr_,
        "statfs": lambda path: {name: getattr(os.statvfs(path), name) for name in _STATFS},
        "readdir": lambda path, fh: [".", "..", *os.listdir(path)],
        "mkdir": os.mkdir,
        "chmod": os.chmod,
        "unlink": os.unlink,
        "utimens": lambda path, times=None: os.utime(path, ns=times),
        "rename": lambda path, new: os.rename(path, source + new),
        "open": lambda path, flags: os.open(path, flags & os.O_ACCMODE),
        "create": lambda path, mode, *_: os.open(path, os.O_WRONLY | os.O_CREAT, mode),
        "read": lambda path, size, offset, fh: os.pread(fh, size, offset),
        "write": lambda path, data, offset, fh: os.pwrite(fh, data, offset),
        "release": lambda path, fh: os.close(fh),
    }
    members = {name: operation(call) for name, call in calls.items()} | {"use_ns": True}
    view = type("View", (mfusepy.Operations,), members)()
    timeouts = dict.fromkeys(("attr_timeout", "entry_timeout", "negative_timeout"), cache_s)
    mfusepy.FUSE(view, point, foreground=True, direct_io=True, **timeouts)


class Mount:
    """A context manager that mounts a view of `source` at `point`."""

    def __init__(self, source, point, cache_s=0):
        """The kernel caches attributes and lookups, including "not found", for `cache_s`."""
        spawn = multiprocessing.get_context("spawn")
        self.point = point
        self._delay_s = spawn.RawValue("d", 0)
        arguments = (str(source), str(point), self._delay_s, cache_s)
        self._server = spawn.Process(target=_serve, args=arguments)

    def __enter__(self):
        self.point.mkdir(exist_ok=True)
        beneath = self.point.stat().st_dev  # What lies beneath may be another mount.
        self._server.start()
        while self.point.stat().st_dev == beneath:
            if not self._server.is_alive():
                raise RuntimeError("cannot mount with FUSE: install fuse3, and allow /dev/fuse")
            time.sleep(0.02)
        self._is_mounted = True
        return self

    def __exit__(self, *_):
        self.delay(0)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._server.join)
            cleanup.callback(self._server.kill)
            if self._is_mounted:
                self.unmount(lazily=True)

    def unmount(self, lazily=False):
        """Unmount, with retries, since a plain unmount fails while any call is in progress."""
        command = ["fusermount3", "-uz" if lazily else "-u", self.point]
        until(lambda: subprocess.run(command, check=False).returncode == 0, seconds=10)
        self._is_mounted = False

    def delay(self, seconds):
        """Hold every operation for this long. A lower value releases those that are waiting."""
        self._delay_s.value = seconds
