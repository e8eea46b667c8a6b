"""Boots a user-mode Linux guest, and runs tests/nfs in it: python -m tests.nfs [PYTEST ARGUMENT...]

The guest sees this machine's files read-only, so it runs this Python and this build of the store.
It has no network device. The NFS server and its clients meet on the guest's loopback interface.

With `--check`, it only says which packages are missing.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# The programs that are needed, and the Debian package of each.
PACKAGES = {
    "linux.uml": "user-mode-linux",
    "rpc.nfsd": "nfs-kernel-server",
    "mount.nfs": "nfs-common",
    "rpcbind": "rpcbind",
    "mkfs.ext4": "e2fsprogs",
    "modprobe": "kmod",
    "ip": "iproute2",
}
TIMEOUT_S = 1800


def init_script(scratch, pytest_arguments):
    """Returns the guest's first process, which leaves pytest's exit status in `scratch`."""
    kept = {
        name: os.environ[name] for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ
    }
    variables = [f"{name}={value}" for name, value in (kept | {"PATH": PATH}).items()]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--color=no"]
    pytest += ["-o", "testpaths=tests/nfs", *pytest_arguments]
    return f"""#!/bin/sh
export {shlex.join(variables)} TMPDIR=/run/tmp
cd {shlex.quote(str(ROOT))}
sh tests/nfs/boot.sh {shlex.quote(str(scratch))} && {shlex.join(pytest)}
echo $? > /run/host/status
echo
echo o > /proc/sysrq-trigger
sleep 60
"""


def run_guest(scratch):
    """Copies the guest's console to standard output, and the kernel's own messages to a file."""
    console, console_end = os.pipe()
    kernel = [shutil.which("linux.uml", path=PATH), "mem=1G", "loglevel=0", f"uml_dir={scratch}"]
    kernel += ["root=/dev/root", "rootfstype=hostfs", "ro", f"init={scratch}/init"]
    kernel += ["con=null", "ssl=null", f"con0=null,fd:{console_end}"]
    with (scratch / "log").open("w") as log:
        # The kernel signals its whole process group when it ends, so it gets a session of its own.
        guest = subprocess.Popen(
            ["timeout", "--signal=KILL", str(TIMEOUT_S), *kernel],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[console_end],
            start_new_session=True,
        )
    os.close(console_end)
    try:
        while output := os.read(console, 4096):
            sys.stdout.buffer.write(output.replace(b"\r", b""))
            sys.stdout.flush()
    except BaseException:
        os.killpg(guest.pid, signal.SIGKILL)
        raise
    finally:
        guest.wait()


def main():
    missing = [package for name, package in PACKAGES.items() if not shutil.which(name, path=PATH)]
    if missing:
        return (
            "The NFS tests need programs that are not installed. On Debian for x86-64, run:\n"
            f"  apt-get install --no-install-recommends {' '.join(missing)}"
        )
    if sys.argv[1:] == ["--check"]:
        return 0
    with tempfile.TemporaryDirectory(prefix="ucm-nfs-") as name:
        scratch = Path(name)
        (scratch / "init").write_text(init_script(scratch, sys.argv[1:]))
        (scratch / "init").chmod(0o700)
        run_guest(scratch)
        if not (scratch / "status").exists():
            return (
                f"{(scratch / 'log').read_text(errors='replace')}\n"
                f"The guest ended before its tests did, or ran for {TIMEOUT_S} s. User-mode Linux "
                "needs ptrace, and a /dev/shm or TMPDIR that has 1 GiB free and allows execution."
            )
        return int((scratch / "status").read_text())


if __name__ == "__main__":
    sys.exit(main())
