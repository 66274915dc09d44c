"""What the supervisor needs of a virtual machine monitor."""

import hashlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self

from casemate.base.errors import CasemateError
from casemate.base.kernels import DEBIAN, KERNELS, MINIMAL
from casemate.linux.cgroups import Limits
from casemate.policy.compiled import Profile
from casemate.runtime.ipc import CallError
from casemate.runtime.release import Artifact, Release
from casemate.supervisor.cell import Cell

# The minimal kernel's built-in arguments, or Debian's initramfs, make the agent's disk the root.
# A panic ends the monitor. Debian's kernel would otherwise test each cipher and probe a keyboard.
KERNEL_ARGUMENTS = "pci=off quiet panic=-1 cryptomgr.notests i8042.noaux i8042.nokbd"


def select_boot_images(release: Release, kernel_name: str) -> tuple[Artifact, Artifact | None]:
    """The kernel's binary, and its initramfs if it has one."""
    kernel, initramfs = KERNELS[kernel_name]
    return release.images[kernel], release.images[initramfs] if initramfs else None


@dataclass(frozen=True)
class Shape:
    """All that a snapshot depends on. Profiles of one shape share a snapshot."""

    vcpus: int
    memory: int
    disk: int
    kernel: Artifact
    agent: Artifact
    root: Artifact
    # A restored guest cannot gain a device, so the drive for a workspace is there from its boot.
    workspace_drive: bool = False
    # Only for a kernel whose drivers are modules.
    initramfs: Artifact | None = None

    @classmethod
    def of(cls, release: Release, profile_name: str) -> Self:
        tenant = release.tenant
        if profile_name not in tenant.profiles:
            known = ", ".join(sorted(tenant.profiles))
            raise CallError(
                "not_found", f"{tenant.name} has no profile {profile_name!r}; it has: {known}"
            )
        profile = tenant.profiles[profile_name]
        kernel, initramfs = select_boot_images(release, release.select_kernel(profile))
        agent, root = release.images["agent"], release.images[f"root-{profile.image}"]
        size, drive = (profile.vcpus, profile.memory, profile.disk), bool(profile.workspaces)
        return cls(*size, kernel, agent, root, drive, initramfs)

    @property
    def kernel_name(self) -> str:
        return DEBIAN if self.initramfs else MINIMAL

    @property
    def images(self) -> dict[str, Artifact]:
        """By field name, which is also the file's name in the monitor's jail."""
        images = {"kernel": self.kernel, "agent": self.agent, "root": self.root}
        return images | {"initramfs": self.initramfs} if self.initramfs else images

    @property
    def artifacts(self) -> tuple[Artifact, ...]:
        return tuple(self.images.values())

    def map_images(self, convert: Callable[[Artifact], Artifact]) -> Self:
        converted: dict[str, Any] = {name: convert(image) for name, image in self.images.items()}
        return replace(self, **converted)

    @property
    def image_digest(self) -> str:
        hashes = "".join(f"{artifact.sha256}\n" for artifact in self.artifacts)
        return "sha256:" + hashlib.sha256(hashes.encode()).hexdigest()


def processor() -> str:
    """Its model, and a digest of the features that a guest may have come to rely on."""
    facts = dict(re.findall(r"(?m)^(model name|flags)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    # Other flags come and go with the host's kernel and microcode.
    features = sorted(re.findall(r"\b(?:avx|amx|sse|xsave|sha|bmi|fma|vaes)\w*", facts["flags"]))
    return f"{facts['model name']} ({hashlib.sha256(repr(features).encode()).hexdigest()[:8]})"


class Snapshot(Protocol):
    async def restore(self, cell: Cell) -> None:
        """Run a clone in `cell`, whose disk is a copy of the template's.

        If the cell has a workspace, the guest is told that its drive has grown.
        """


class Monitor(Protocol):
    name: str
    # "hardware", or "emulated" where the boundary is only the monitor's own code.
    isolation: str
    # In words, all that must be the same for saved memory to load.
    fit: str

    def can_load(self, fit: str) -> bool:
        """Whether memory that was saved under `fit` may run here."""

    def limits(self, shape: Shape) -> Limits:
        """What the monitor's cgroup may use, the guest included."""

    async def snapshot(
        self, cell: Cell, shape: Shape, booted: Callable[[], Awaitable[None]]
    ) -> Snapshot:
        """Boot a machine, wait for `booted`, save it and stop it."""

    async def boot(self, cell: Cell, shape: Shape) -> None:
        """Start a new kernel on the cell's disk."""

    async def freeze(self, cell: Cell) -> None:
        """Stop the guest's processors and devices."""

    async def thaw(self, cell: Cell) -> None:
        """Let the guest run, whatever was begun since `freeze`."""

    async def save(self, cell: Cell) -> None:
        """Write a frozen machine to the cell's outputs."""

    async def load(self, cell: Cell, shape: Shape, folder: Path) -> None:
        """Run a machine from its collected outputs, on a copy of the disk that it had."""


@dataclass
class Unusable:
    """Stands in for a monitor that cannot work here, and starts nothing."""

    cause: CasemateError
    name: str = "none"
    isolation: str = "none"
    fit: str = "none"

    def can_load(self, fit: str) -> bool:
        return fit == self.fit

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise self.cause

    limits = snapshot = boot = freeze = thaw = save = load = _refuse


def permits_kernel(monitor: Monitor, profile: Profile, kernel_name: str) -> bool:
    """Only an emulated host, which is for trials, runs a kernel that `profile` does not declare."""
    return kernel_name == profile.kernel or monitor.isolation == "emulated"


def while_saving(monitor: Monitor, shape: Shape) -> Limits:
    """What a monitor writes is charged to it, until that reaches the disk."""
    limits = monitor.limits(shape)
    return replace(limits, memory=limits.memory + shape.memory)
