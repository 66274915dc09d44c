"""Firecracker under its jailer, with KVM as the boundary."""

import asyncio
import os
import shutil
import weakref
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.firecracker import install
from casemate.firecracker.cpu_template import build_cpu_template
from casemate.firecracker.pin import format_version
from casemate.linux.cgroups import Limits
from casemate.supervisor import firecracker_api as api
from casemate.supervisor import firecracker_jail as jail
from casemate.supervisor import firecracker_threads as threads
from casemate.supervisor.cell import Cell
from casemate.supervisor.monitor import Shape, processor, while_saving

# The monitor, its jail, and enough page cache for a guest with full memory to use its disks.
OVERHEAD = 128 << 20
KERNEL_MODULES = Path("/sys/module")


def read_cpu_flags() -> set[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return set(next(line for line in lines if line.startswith("flags")).partition(":")[2].split())


def _is_nesting_enabled() -> bool:
    parameters = KERNEL_MODULES.glob("kvm_*/parameters/nested")
    return {path.read_text().strip() for path in parameters} not in ({"0"}, {"N"})


async def _start(
    programs: Path,
    cell: Cell,
    shape: Shape,
    requests: list[api.Request],
    saved: Mapping[str, Path],
    *,
    then: tuple[api.Request, ...] = (),
) -> None:
    """The last request makes the VM. `then` is sent once the monitor is fully confined."""
    images = {name: image.path for name, image in shape.images.items()}
    drives = cell.drives(workspace=shape.workspace_drive)
    jailed = await asyncio.to_thread(
        jail.launch,
        cell,
        programs,
        readable={**images, **saved},
        writable={**drives, **{f"new-{n}": path for n, path in cell.outputs.items()}},
        largest_file=max(shape.memory, shape.disk, *(d.stat().st_size for d in drives.values())),
    )

    def make() -> None:
        api.send(jailed.pid, *requests[:-1])
        with threads.timer_charged_to(cell.cgroup):
            api.send(jailed.pid, requests[-1])
        threads.require_filters(jailed.pid)
        api.send(jailed.pid, *then)

    with jailed.log:
        try:
            await asyncio.to_thread(make)
        except (CasemateError, FileNotFoundError, ProcessLookupError) as error:
            cause = error if isinstance(error, CasemateError) else "Firecracker ended."
            raise CasemateError(f"{cause} {jailed.last_words()}".strip()) from error


async def _load(programs: Path, cell: Cell, shape: Shape, folder: Path) -> None:
    saved = {name: folder / name for name in cell.outputs}
    await _start(programs, cell, shape, [api.LOAD], saved, then=(api.RESUME,))


async def _send(cell: Cell, request: api.Request) -> None:
    await asyncio.to_thread(api.send, threads.monitor_in(cell.cgroup), request)


@dataclass(frozen=True)
class FirecrackerSnapshot:
    programs: Path
    shape: Shape
    directory: Path

    async def restore(self, cell: Cell) -> None:
        grown = self.shape.workspace_drive and cell.workspace.exists()
        await _load(self.programs, cell, self.shape, self.directory)
        if grown:
            await _send(cell, api.reopen("workspace"))


class Firecracker:
    name = "firecracker"
    isolation = "hardware"

    def __init__(self, programs: Path, snapshots: Path) -> None:
        # A snapshot suits only the version that made it, so a later switch of links must not count.
        self._programs = programs.resolve()
        series = ".".join(os.uname().release.split(".")[:2])
        version = install.version(programs)
        self._cpu_template = build_cpu_template(version, read_cpu_flags())
        # Saved memory keeps the CPUID that it booted with, so it must have had this template.
        vmm = f"Firecracker {format_version(version)} ({self._cpu_template.description})"
        self.fit = f"{vmm} on Linux {series} and {processor()}"
        self._fit_without_template = self.fit.replace(f" ({self._cpu_template.description})", "")
        self._snapshots = snapshots
        # Running clones keep their files open.
        shutil.rmtree(snapshots, ignore_errors=True)

    def can_load(self, fit: str) -> bool:
        """Memory from release 0.1.0 had no template. It loads where the host makes one needless."""
        if fit == self._fit_without_template:
            return not (self._cpu_template.hides_amx or _is_nesting_enabled())
        return fit == self.fit

    def limits(self, shape: Shape) -> Limits:
        # Page tables, the host's and KVM's, grow with the guest.
        memory = shape.memory + shape.memory // 64 + OVERHEAD
        return Limits(shape.vcpus, memory, tasks=16 + shape.vcpus)

    async def boot(self, cell: Cell, shape: Shape) -> None:
        requests = [*api.describe(shape, self._cpu_template), api.START]
        await _start(self._programs, cell, shape, requests, {})

    async def freeze(self, cell: Cell) -> None:
        await _send(cell, api.PAUSE)

    async def thaw(self, cell: Cell) -> None:
        await _send(cell, api.RESUME)

    async def save(self, cell: Cell) -> None:
        await _send(cell, api.SAVE)

    async def load(self, cell: Cell, shape: Shape, folder: Path) -> None:
        await _load(self._programs, cell, shape, folder)

    async def snapshot(
        self, cell: Cell, shape: Shape, booted: Callable[[], Awaitable[None]]
    ) -> FirecrackerSnapshot:
        snapshot = FirecrackerSnapshot(self._programs, shape, self._snapshots / cell.name)
        self._snapshots.mkdir(mode=0o700, exist_ok=True)
        snapshot.directory.mkdir()
        remove = weakref.finalize(snapshot, shutil.rmtree, snapshot.directory, ignore_errors=True)
        try:
            cell.cgroup.limit(while_saving(self, shape))
            await self.boot(cell, shape)
            await booted()
            await self.freeze(cell)
            await self.save(cell)
            await asyncio.to_thread(cell.stop)
            await asyncio.to_thread(cell.collect, snapshot.directory)
        except BaseException:
            remove()
            raise
        return snapshot
