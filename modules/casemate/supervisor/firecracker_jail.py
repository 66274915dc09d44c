"""Starts Firecracker under the jailer, in a jail that exists only in its own mount namespace.

The jail is a small tmpfs with single files bound into it. So a monitor that is broken into
cannot fill the host's disk, and whatever it leaves in the jail ends with it, unread.
"""

import contextlib
import os
import subprocess
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from casemate.base import syscalls
from casemate.base.errors import CasemateError
from casemate.base.text import printable
from casemate.supervisor import firecracker_api as api
from casemate.supervisor.cell import Cell

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT = 1, 2, 4, 8, 32
MS_BIND, MS_REC, MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18
# All the room in a jail. The log lives there.
SPARE_BYTES = 256 << 10
START_SECONDS = 30


@dataclass(frozen=True)
class Jailed:
    pid: int
    log: IO[bytes]

    def last_words(self) -> str:
        """Only for use before a guest has run anyone's code."""
        lines = self.log.read(SPARE_BYTES).decode(errors="replace").splitlines()
        # Each line starts with a time and a thread's name.
        return printable("; ".join(line.partition("] ")[2] for line in lines[:3])[:600])


def _bind(source: Path, place: Path, flags: int) -> None:
    place.touch()
    syscalls.mount(source, place, MS_BIND)
    syscalls.mount(source, place, MS_REMOUNT | MS_BIND | MS_NOSUID | MS_NODEV | flags)


def _furnish(root: Path, readable: Mapping[str, Path], writable: Mapping[str, Path]) -> None:
    (root / "vm").mkdir(parents=True)
    (root / "vm").chmod(0o755)
    for name, source in {**readable, **writable}.items():
        _bind(source, root / "vm" / name, MS_NOEXEC | (0 if name in writable else MS_RDONLY))


def launch(
    cell: Cell,
    programs: Path,
    *,
    readable: Mapping[str, Path],
    writable: Mapping[str, Path],
    largest_file: int,
) -> Jailed:
    """Returns once the API answers. The named files appear under /vm."""
    firecracker, base = (programs / "firecracker").resolve(), cell.directory / "jail"
    root = base / firecracker.name / cell.name / "root"
    # The cell has the cgroup and the network namespace, and the jailer starts inside both.
    argv = [
        *(str(programs / "jailer"), "--id", cell.name, "--exec-file", str(firecracker)),
        *("--uid", str(cell.uid), "--gid", str(cell.uid), "--chroot-base-dir", str(base)),
        *("--new-pid-ns", "--resource-limit", f"fsize={largest_file}", "--"),
        *("--api-sock", f"/{api.SOCKET}", "--log-path", "/log", "--level", "Error"),
    ]
    base.mkdir()
    # The jailer gives each monitor its own copy of the program. On a disk, it holds no memory down.
    copy = cell.directory / "program"
    copy.touch(0o700)
    for path in writable.values():
        os.chown(path, cell.uid, cell.uid)

    def in_own_namespace() -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        os.unshare(os.CLONE_NEWNS)
        syscalls.mount("none", Path("/"), MS_REC | MS_PRIVATE)
        syscalls.mount(
            "jail", base, MS_NOSUID, "tmpfs", f"size={SPARE_BYTES},nr_inodes=64,mode=700"
        )
        _furnish(root, readable, writable)
        _bind(copy, root / firecracker.name, 0)
        log = (root / "log").open("x+b", buffering=0)
        os.fchown(log.fileno(), cell.uid, cell.uid)
        return cell.spawn(argv, ()), log

    # A thread cannot go back to sharing the process's mounts, so this one does nothing else.
    with ThreadPoolExecutor(1) as thread:
        jailer, log = thread.submit(in_own_namespace).result()
    with contextlib.ExitStack() as stack:
        stack.enter_context(log)
        jailed = Jailed(_wait(cell, jailer), log)
        stack.pop_all()
    return jailed


def _wait(cell: Cell, jailer: subprocess.Popen[bytes]) -> int:
    """The process id comes from the cgroup, never from the file that the jailer leaves."""
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        # The jailer ends as soon as it has started Firecracker.
        if jailer.poll() is not None:
            pids = cell.cgroup.pids()
            if not pids:
                raise CasemateError(f"Firecracker did not start: {cell.complaint()}")
            with contextlib.suppress(OSError):
                api.connect(min(pids)).close()
                return min(pids)
        time.sleep(0.001)
    raise CasemateError(f"Firecracker did not start in {START_SECONDS} s")
