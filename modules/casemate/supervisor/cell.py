"""What one virtual machine has to itself on the host: user, namespace, cgroup and directory."""

import asyncio
import contextlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from casemate.base import syscalls
from casemate.base.text import printable
from casemate.guest.contract import PLACEHOLDER_BYTES
from casemate.linux.cgroups import Cgroup, Limits
from casemate.linux.jail import SYSTEM_PATH
from casemate.linux.netns import Namespace
from casemate.runtime.config import HostConfig
from casemate.runtime.ipc import CallError
from casemate.supervisor import disks, network


class Cell:
    """Its methods block, so callers run them in a thread."""

    def __init__(self, name: str, uid: int, directory: Path, cgroup: Cgroup) -> None:
        self.name = name
        self.uid = uid
        self.directory = directory
        self.disk = directory / "disk"
        # A link to a workspace's disk, a copy of one, or a placeholder.
        self.workspace = directory / "workspace"
        # Where the monitor writes when it saves the machine. They are empty at other times.
        self.outputs = {name: directory / name for name in ("memory", "state")}
        self.cgroup = cgroup
        self.namespace: Namespace | None = None
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def network(self) -> Namespace:
        if self.namespace is None:
            raise CallError("not_found", f"sandbox {self.name} was not found")
        return self.namespace

    def build(self, limits: Limits) -> None:
        self.directory.mkdir(mode=0o700, parents=True)
        for path in self.outputs.values():
            path.touch(0o600)
        self.cgroup.create(limits)
        self.namespace = Namespace.create()
        network.configure(self.namespace, self.uid)

    def drives(self, *, workspace: bool) -> dict[str, Path]:
        """The writable ones, by their names in the jail."""
        if not workspace:
            return {"disk": self.disk}
        if not self.workspace.exists():
            self.workspace.touch(0o600)
            os.truncate(self.workspace, PLACEHOLDER_BYTES)
        return {"disk": self.disk, "workspace": self.workspace}

    def adopt(self, namespace_inode: int) -> bool:
        """Take back a machine that an earlier supervisor started. False if it has ended."""
        for pid in self.cgroup.pids():
            with contextlib.suppress(OSError):
                namespace = Namespace.of_process(pid)
                if namespace.inode == namespace_inode:
                    self.namespace = namespace
                    return True
                namespace.close()
        return False

    def spawn(self, argv: list[str], fds: Sequence[int]) -> subprocess.Popen[bytes]:
        """Start the monitor, in its own session so that it outlives the supervisor."""
        # When the host runs out of memory, a sandbox goes before any service does.
        argv = self.cgroup.command(["choom", "-n", "1000", "--", *argv])
        # The pipe bounds the monitor's messages: once it is full, they are lost.
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        messages = os.fdopen(reader, "rb", buffering=0)
        with os.fdopen(writer, "wb") as sink, self.network.entered():
            self._child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=sink,
                pass_fds=fds,
                env={"PATH": SYSTEM_PATH},
                start_new_session=True,
            )
        self._child.stderr = messages
        return self._child

    def complaint(self) -> str:
        """What the monitor has said. Only for use before a guest has run anyone's code."""
        said = self._child.stderr.read(2000) if self._child and self._child.stderr else None
        return printable((said or b"").decode(errors="replace").strip())

    def status(self) -> int | None:
        """How the process that this supervisor started has ended, if it has."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(1) if (child := self._child) else None
        return None

    def collect(self, folder: Path) -> None:
        """Copy out what the monitor has saved. It can still write to the originals."""
        for name, path in self.outputs.items():
            if path.stat().st_size:
                # Most of a guest's memory is blank.
                disks.dig_holes(path)
                disks.clone(path, folder / name)
                (folder / name).chmod(0o444)

    def disk_used(self) -> int:
        return sum(map(disks.used, self.directory.iterdir()))

    def empty_outputs(self) -> None:
        for path in self.outputs.values():
            os.truncate(path, 0)

    def stop(self) -> None:
        self.cgroup.destroy()
        if self._child:
            # It is not in the cgroup yet if it has only just started.
            self._child.kill()
            self._child.wait()
            if self._child.stderr:
                self._child.stderr.close()
            self._child = None

    def destroy(self) -> None:
        self.stop()
        # Forgotten at once, since the rest may fail and be tried again.
        namespace, self.namespace = self.namespace, None
        if namespace:
            namespace.close()
        if self.directory.exists():
            shutil.rmtree(self.directory)

    async def exited(self) -> None:
        """Returns once any process of the monitor has ended."""
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        with contextlib.ExitStack() as stack, contextlib.suppress(ProcessLookupError):
            pids = self.cgroup.pids()
            for pid in pids:
                fd = syscalls.open_pidfd(pid)
                stack.callback(os.close, fd)
                loop.add_reader(fd, ended.set)
                stack.callback(loop.remove_reader, fd)
            if pids:
                await ended.wait()


class Cells:
    """Hands out cells, each with a user id that no other holds."""

    def __init__(self, config: HostConfig, directory: Path) -> None:
        self._directory = directory
        self._cgroup = Cgroup(config.cgroup)
        # Twice the cap leaves room for templates, and for sandboxes that are still ending.
        first = config.first_sandbox_uid
        self._free = dict.fromkeys(range(first, first + 2 * config.max_sandboxes))

    def take(self, name: str, uid: int | None = None) -> Cell:
        if uid is None and not self._free:
            raise CallError("resource_exhausted", "the host has no free user id")
        uid = uid or next(iter(self._free))
        self._free.pop(uid, None)
        return Cell(name, uid, self._directory / name, self._cgroup / name)

    async def destroy(self, cell: Cell) -> None:
        await asyncio.to_thread(cell.destroy)
        self._free[cell.uid] = None

    def sweep(self, keep: set[str]) -> None:
        """Remove whatever an earlier supervisor left, apart from the named cells."""
        found = {path.name for path in self._directory.glob("*")} | set(self._cgroup.children())
        for name in found - keep:
            Cell(name, 0, self._directory / name, self._cgroup / name).destroy()
