"""Gives a host the monitor that it is set to use, once that is known to work here."""

import asyncio
import contextlib
import hashlib
import os
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.kernels import select_kernel_images
from casemate.base.layout import HostLayout
from casemate.firecracker import pin
from casemate.linux import cgroups
from casemate.policy.images import SHIPPED
from casemate.runtime.config import HostConfig
from casemate.runtime.release import LiveRelease, Release
from casemate.supervisor import agent, disks
from casemate.supervisor.cell import Cell
from casemate.supervisor.firecracker import Firecracker
from casemate.supervisor.firecracker_threads import KVM
from casemate.supervisor.monitor import Monitor, Shape, select_boot_images
from casemate.supervisor.qemu import Qemu

PROBE_SECONDS = 60


class ProbeError(CasemateError):
    """A guest was tried, and did not boot."""


async def choose(layout: HostLayout, config: HostConfig) -> Monitor:
    """Raises with the reason where this machine cannot confine a sandbox."""
    if config.monitor == "firecracker" and config.monitor_dir is None:
        raise CasemateError(f"{layout.config} names Firecracker, but no monitor_dir")
    faults = [_kvm_fault()] if config.monitor == "firecracker" else []
    if missing := cgroups.missing_controllers():
        faults.append(f"the kernel offers no {' or '.join(missing)} cgroup controller")
    if any(faults):
        raise CasemateError("; and ".join(filter(None, faults)))
    if config.monitor == "qemu":
        return Qemu()
    assert config.monitor_dir is not None
    monitor = Firecracker(config.monitor_dir, layout.machines / "snapshots")
    # A restart must be quick, since running sandboxes wait for it.
    passed, key = layout.state("supervisor") / "probe", probe_key(config.monitor_dir)
    if not passed.exists() or passed.read_text() != key:
        await _probe(monitor, layout, config)
        write_atomic(passed, key.encode())
    return monitor


def _kvm_fault() -> str:
    try:
        os.close(os.open(KVM, os.O_RDWR))
    except OSError as error:
        return (
            f"there is no working KVM ({KVM}: {error.strerror}). Turn virtualization on in the "
            "firmware, or nested virtualization for a VM, and load kvm_intel or kvm_amd"
        )
    return ""


def probe_key(programs: Path) -> str:
    """A probe's result holds for these programs, until the machine restarts."""
    digest = hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    for name in pin.PROGRAMS:
        digest.update((programs / name).read_bytes())
    return digest.hexdigest()


def _smallest(release: Release) -> Shape:
    images = release.images
    # A tenant's own image that does not boot would look like a fault in KVM.
    roots = (*(f"root-{name}" for name in SHIPPED), *sorted(images))
    root = next(name for name in roots if name in images and name.startswith("root-"))
    kernel, initramfs = select_boot_images(release, next(iter(select_kernel_images(images))))
    return Shape(1, 256 << 20, 64 << 20, kernel, images["agent"], images[root], initramfs=initramfs)


async def _probe(monitor: Firecracker, layout: HostLayout, config: HostConfig) -> None:
    """/dev/kvm can exist, and make VMs, and still fail part way through a guest's boot."""
    shape = _smallest(LiveRelease(layout.release).get())
    # Just past the ids of sandboxes, some of which may be running.
    uid = config.first_sandbox_uid + 2 * config.max_sandboxes
    cgroup = cgroups.Cgroup(config.cgroup) / "probe"
    cell = Cell("probe", uid, layout.machines / "probe", cgroup)
    cell.destroy()
    with contextlib.ExitStack() as stack:
        stack.callback(cell.destroy)
        cell.build(monitor.limits(shape))
        disks.make(cell.disk, shape.disk)
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                await monitor.boot(cell, shape)
                await agent.listening(cell)
        except (CasemateError, OSError) as error:
            cause = str(error) or f"it was not up after {PROBE_SECONDS} s"
            raise ProbeError(f"Firecracker cannot boot a guest on this KVM: {cause}") from error
