"""QEMU's emulated microvm, for machines where KVM cannot boot a guest."""

import asyncio
import fcntl
import functools
import os
import re
import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from casemate.base import syscalls
from casemate.base.errors import CasemateError
from casemate.guest.contract import GUEST_MAC
from casemate.linux import jail, tools
from casemate.linux.cgroups import Limits
from casemate.supervisor import qemu_control as qmp
from casemate.supervisor.cell import Cell
from casemate.supervisor.monitor import KERNEL_ARGUMENTS, Shape, processor
from casemate.supervisor.network import TAP

PROGRAM = "qemu-system-x86_64"
TUNSETIFF, IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x400454CA, 0x2, 0x1000, 0x4000
SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
# Nothing sets up the legacy timer or its controller. A first tick that comes after the firmware has
# left reaches Linux as vector 0 and kills it, and the later ones keep an idle monitor awake.
MACHINE = "microvm,memory-backend=ram,isa-serial=off,usb=off,pcie=off,pit=off,pic=off"
# The emulator's own heap and its cache of translated code.
OVERHEAD = 320 << 20

Start = Literal["boot", "load"]


@functools.cache
def _tsc_khz() -> int:
    """The guest reads the host's counter, and cannot time it under emulation."""
    found = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    if not found:
        raise CasemateError("/proc/cpuinfo gives no clock rate; a host must be x86-64")
    # Linux defines this figure as twice the counter's rate in MHz.
    return round(float(found[1]) * 500)


def _arguments(shape: Shape, tap: int, control: int, memory: int | None, start: Start) -> list[str]:
    backend = f"ram,size={shape.memory}"
    if memory is not None:
        share = "on" if start == "boot" else "off"
        backend = f"file,size={shape.memory},mem-path=/proc/self/fd/{memory},share={share}"
    kernel = f"{KERNEL_ARGUMENTS} reboot=t tsc=reliable tsc_early_khz={_tsc_khz()}"
    options = [
        ("-machine", MACHINE),
        ("-accel", "tcg,tb-size=128"),
        # Emulated, string instructions move a byte at a time, and a fifth level slows page walks.
        # Without VMX and SVM, a guest cannot reach the monitor's nested virtualization code.
        ("-cpu", "max,-erms,-fsrm,-la57,-vmx,-svm"),
        ("-smp", str(shape.vcpus)),
        ("-m", f"{shape.memory >> 20}M"),
        ("-object", f"memory-backend-{backend},id=ram"),
        ("-kernel", "/vm/kernel"),
        *([("-initrd", "/vm/initramfs")] if shape.initramfs else []),
        ("-append", kernel),
        ("-display", "none"),
        ("-sandbox", SECCOMP),
        ("-global", "virtio-mmio.force-legacy=false"),
        ("-chardev", f"socket,id=control,fd={control},server=on,wait=off"),
        ("-mon", "chardev=control,mode=control"),
        ("-netdev", f"tap,id=net,fd={tap}"),
    ]
    for name, access in (
        ("agent", "read-only=on"),
        ("root", "read-only=on"),
        ("disk", "werror=report"),
        *([("workspace", "werror=report")] if shape.workspace_drive else []),
    ):
        # Only a workspace has to survive a power cut.
        cache = "writeback" if name == "workspace" else "unsafe"
        drive = f"id={name},file=/vm/{name},format=raw,if=none,cache={cache},file.locking=off"
        options += [("-drive", f"{drive},{access}"), ("-device", f"virtio-blk-device,drive={name}")]
    options.append(("-device", f"virtio-net-device,netdev=net,mac={GUEST_MAC}"))
    if start == "load":
        options.append(("-incoming", "defer"))
    flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
    return [PROGRAM, *flags, *(word for option in options for word in option)]


def _launch(cell: Cell, shape: Shape, memory: IO[bytes] | None, start: Start) -> None:
    """Start QEMU with its devices already open. With no file, its memory is its own."""
    drives = cell.drives(workspace=shape.workspace_drive)
    for path in drives.values():
        os.chown(path, cell.uid, cell.uid)
    with (
        qmp.listener(cell) as control,
        cell.network.entered(),
        Path("/dev/net/tun").open("r+b", buffering=0) as tap,
    ):
        flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR
        fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", TAP.encode(), flags))
        fds = tap.fileno(), control.fileno(), memory.fileno() if memory else None
        command = jail.command(
            _arguments(shape, *fds, start),
            uid=cell.uid,
            readable=[(image.path, f"/vm/{name}") for name, image in shape.images.items()],
            writable=[(path, f"/vm/{name}") for name, path in drives.items()],
            unshare=["pid"],
        )
        cell.spawn(command, [fd for fd in fds if fd is not None])


async def _start(cell: Cell, shape: Shape, start: Start) -> None:
    await asyncio.to_thread(_launch, cell, shape, None, start)
    # Until it answers it may not have joined its cgroup, and would be taken for dead.
    async with qmp.session(cell, starting=True):
        pass


async def _load(cell: Cell, shape: Shape, memory: IO[bytes] | None, state: Path) -> None:
    await asyncio.to_thread(_launch, cell, shape, memory, "load")
    with state.open("rb") as file:
        async with qmp.session(cell, starting=True) as session:
            await session.migrate("migrate-incoming", file)
            await session.execute("cont")


@dataclass(frozen=True)
class QemuSnapshot:
    shape: Shape
    memory: IO[bytes]
    state: IO[bytes]

    async def restore(self, cell: Cell) -> None:
        grown = self.shape.workspace_drive and cell.workspace.exists()
        # Opened afresh, so that each clone reads from its own offset.
        await _load(cell, self.shape, self.memory, Path(f"/proc/self/fd/{self.state.fileno()}"))
        if grown:
            size = cell.workspace.stat().st_size
            async with qmp.session(cell) as session:
                await session.execute("block_resize", {"device": "workspace", "size": size})


class Qemu:
    name = "qemu"
    isolation = "emulated"

    def __init__(self) -> None:
        version = re.findall(r"\d+\.\d+", tools.run(PROGRAM, "--version"))[0]
        self.fit = f"QEMU {version} on {processor()}"

    def can_load(self, fit: str) -> bool:
        return fit == self.fit

    def limits(self, shape: Shape) -> Limits:
        # The first clone to touch a page pays for the snapshot's blank page and for its own copy.
        return Limits(shape.vcpus, 2 * shape.memory + OVERHEAD, tasks=96 + shape.vcpus)

    async def boot(self, cell: Cell, shape: Shape) -> None:
        await _start(cell, shape, "boot")

    async def start_paused(self, cell: Cell, shape: Shape) -> None:
        """Start the monitor with all of its devices, and run no guest code."""
        await _start(cell, shape, "load")

    async def freeze(self, cell: Cell) -> None:
        async with qmp.session(cell) as session:
            await session.execute("stop")

    async def thaw(self, cell: Cell) -> None:
        async with qmp.session(cell) as session:
            await session.execute("migrate_cancel")
            await session.migration_end()
            await session.execute("cont")

    async def save(self, cell: Cell) -> None:
        """A clone's memory is private, so it goes into the one file with the devices' state."""
        with cell.outputs["state"].open("wb") as state:
            async with qmp.session(cell) as session:
                await session.migrate("migrate", state)

    async def load(self, cell: Cell, shape: Shape, folder: Path) -> None:
        await _load(cell, shape, None, folder / "state")

    async def snapshot(
        self, cell: Cell, shape: Shape, booted: Callable[[], Awaitable[None]]
    ) -> QemuSnapshot:
        memory, state = syscalls.create_memfd("memory"), syscalls.create_memfd("state")
        memory.truncate(shape.memory)
        await asyncio.to_thread(_launch, cell, shape, memory, "boot")
        async with qmp.session(cell, starting=True) as session:
            await booted()
            await session.execute("stop")
            await session.migrate("migrate", state)
        await asyncio.to_thread(cell.stop)
        # QEMU opens even a private mapping's file for writing. Unsealed, one broken-into monitor
        # could rewrite the memory of every clone.
        for file in (memory, state):
            syscalls.seal_memfd(file)
        return QemuSnapshot(shape, memory, state)
