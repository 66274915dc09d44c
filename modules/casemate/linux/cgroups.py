"""Control groups, version 1 or 2. They limit processes, and are how we find and end them."""

import contextlib
import errno
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from casemate.base import syscalls
from casemate.base.errors import CasemateError

ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = ("cpu", "memory", "pids")
_PERIOD = 100_000


@dataclass(frozen=True)
class Limits:
    cpus: int
    memory: int
    tasks: int


def version() -> int:
    return 2 if (ROOT / "cgroup.controllers").exists() else 1


def missing_controllers() -> list[str]:
    if version() == 2:
        present = (ROOT / "cgroup.controllers").read_text().split()
        return [name for name in CONTROLLERS if name not in present]
    return [name for name in CONTROLLERS if not (ROOT / name / "cgroup.procs").exists()]


def _write(path: Path, value: object) -> None:
    # No O_CREAT: where a controller is missing, this must fail and not make a plain file.
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


class Cgroup:
    def __init__(self, name: str) -> None:
        self.name = name
        self._unified = version() == 2
        self._directory = {c: ROOT / ("" if self._unified else c) / name for c in CONTROLLERS}
        self.directories = sorted(set(self._directory.values()))

    def __truediv__(self, child: str) -> "Cgroup":
        return Cgroup(f"{self.name}/{child}")

    def create(self, limits: Limits | None = None) -> None:
        if missing := missing_controllers():
            raise CasemateError(f"the kernel offers no {' or '.join(missing)} cgroup controller")
        try:
            for directory in self.directories:
                directory.mkdir(parents=True, exist_ok=True)
            if self._unified:
                for parent in reversed(Path(self.name).parents):
                    enable = " ".join(f"+{name}" for name in CONTROLLERS)
                    _write(ROOT / parent / "cgroup.subtree_control", enable)
            if limits:
                self.limit(limits)
        except OSError as error:
            raise CasemateError(f"cannot set up cgroup {self.name}: {error}") from error

    def limit(self, limits: Limits) -> None:
        quota = limits.cpus * _PERIOD
        values: dict[str, object]
        if self._unified:
            values = {"cpu.max": f"{quota} {_PERIOD}", "memory.max": limits.memory}
            swap_file, swap = "memory.swap.max", 0
        else:
            values = {"cpu.cfs_quota_us": quota, "memory.limit_in_bytes": limits.memory}
            swap_file, swap = "memory.memsw.limit_in_bytes", limits.memory
        # A kernel with no swap accounting has no such file.
        if (self._directory["memory"] / swap_file).exists():
            values[swap_file] = swap
            if not self._unified:
                # It may at no moment be below the limit on memory.
                _write(self._directory["memory"] / swap_file, -1)
        for name, value in {**values, "pids.max": limits.tasks}.items():
            _write(self._directory[name.partition(".")[0]] / name, value)

    def unlimited(self) -> list[str]:
        """The controllers that set it no cap."""
        older = {"cpu": "cpu.cfs_quota_us", "memory": "memory.limit_in_bytes"}
        names = {c: f"{c}.max" for c in CONTROLLERS} | ({} if self._unified else older)
        caps = {c: (self._directory[c] / name).read_text().split()[0] for c, name in names.items()}
        return [c for c, cap in caps.items() if not cap.isdigit() or int(cap) >> 60]

    def command(self, argv: list[str]) -> list[str]:
        """A command that joins this cgroup and only then becomes `argv`."""
        script = 'until [ "$1" = -- ]; do echo 0 > "$1" || exit; shift; done; shift; exec "$@"'
        files = [str(directory / "cgroup.procs") for directory in self.directories]
        return ["/bin/sh", "-c", script, "join", *files, "--", *argv]

    def children(self) -> list[str]:
        return sorted({path.name for top in self.directories for path in top.glob("*/")})

    def pids(self) -> set[int]:
        found: set[int] = set()
        for directory in self.directories:
            # The cgroup may not exist, or may go while it is read.
            with contextlib.suppress(OSError):
                found.update(map(int, (directory / "cgroup.procs").read_text().split()))
        return found

    def signal(self, number: int) -> None:
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                fd = syscalls.open_pidfd(pid)
                try:
                    # The id may have passed to another process before it was pinned.
                    if pid in self.pids():
                        syscalls.send_signal(fd, number)
                finally:
                    os.close(fd)

    def destroy(self, timeout: float = 30.0) -> None:
        """Kill all that runs here and below, and remove the cgroups."""
        for child in self.children():
            (self / child).destroy(timeout)
        deadline = time.monotonic() + timeout
        for directory in self.directories:
            while directory.exists():
                self.signal(signal.SIGKILL)
                try:
                    directory.rmdir()
                except FileNotFoundError:
                    # Another process was removing it too.
                    break
                except OSError as error:
                    if error.errno != errno.EBUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.005)
