"""Exercises what a host needs from this machine, without any image.

It runs as root before a build. With the argument `qemu` it also starts that monitor.
The last line on stderr gives the cause of a failure.
"""

import asyncio
import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from casemate.base import syscalls
from casemate.base.errors import CasemateError
from casemate.base.layout import SERVICES
from casemate.base.text import get_last_line
from casemate.linux import jail
from casemate.local import slots, software

TIMEOUT_SECONDS = 120
_IMPORT_SERVICES = "--import-services"


def _import_services() -> None:
    for name in SERVICES:
        importlib.import_module(f"casemate.{name}.service")
    with syscalls.create_memfd("preflight") as file:
        syscalls.seal_memfd(file)
    os.close(syscalls.open_pidfd(os.getpid()))


def _check_services(uid: int) -> None:
    """Load the services' code with a service's user id and view of the file system."""
    command = jail.command(
        software.python(__spec__.name, _IMPORT_SERVICES),
        uid=uid,
        readable=[(path, path) for path in software.list_service_paths()],
        unshare=["pid", "net"],
    )
    result = subprocess.run(
        command,
        env={"PATH": jail.SYSTEM_PATH},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if result.returncode:
        raise CasemateError(f"the services cannot start: {get_last_line(result.stderr)}")


def _check_sandbox(slot: slots.Slot, directory: Path, *, qemu: bool) -> None:
    """Create a sandbox's cgroup, namespace, rules and disk, and start its monitor with no guest."""
    from casemate.linux.cgroups import Limits
    from casemate.runtime.release import Artifact
    from casemate.supervisor import disks, network
    from casemate.supervisor.cell import Cell
    from casemate.supervisor.monitor import Shape
    from casemate.supervisor.qemu import Qemu

    cell = Cell("preflight", slot.first_uid, directory / "cell", slot.cgroup / "preflight")
    try:
        cell.build(Limits(cpus=1, memory=1 << 30, tasks=128))
        for listener in network.listeners(cell.network):
            listener.close()
        disks.make(cell.disk, 64 << 20)
        if qemu:
            image = Artifact(path=directory / "image", sha256="")
            image.path.write_bytes(bytes(1 << 20))
            shape = Shape(1, 128 << 20, 64 << 20, image, image, image)
            asyncio.run(Qemu().start_paused(cell, shape))
    finally:
        cell.destroy()


def _check_host(*, qemu: bool) -> None:
    with contextlib.ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="casemate-preflight-"))
        )
        slot = slots.claim(directory)
        stack.callback(slot.release)
        stack.callback(slot.cgroup.destroy)
        _check_sandbox(slot, directory, qemu=qemu)
        _check_services(slot.first_uid)


if __name__ == "__main__":
    os.umask(0o022)
    try:
        if _IMPORT_SERVICES in sys.argv:
            _import_services()
        else:
            _check_host(qemu="qemu" in sys.argv)
    except (CasemateError, OSError, subprocess.TimeoutExpired) as error:
        sys.exit(" ".join(str(error).split()))
