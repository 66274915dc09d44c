"""The source files that images are built from, as they were at one moment."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Self

from casemate.base.errors import CasemateError
from casemate.base.kernels import KERNELS, MINIMAL

PACKAGE = Path(__file__).resolve().parents[1]
# Where the flake expects the package, and so the agent.
PACKAGE_IN_FLAKE = "modules/casemate/"
# What only the images that policies declare are built with.
DECLARED = "nix/declared/"
# In a policy folder, where `image update` keeps newer pins for the shipped images.
MOVED = "locks"
# Prefixes of the files that cannot affect the minimal kernel. While its key stays the same, a
# local host knows without running Nix that it needs no compile.
_NOT_KERNEL_INPUTS = (
    *("nix/agent/", "nix/kernel-debian/", "nix/root", "nix/disk.sh", "nix/packages.toml"),
    *("nix/locks/agent", "nix/locks/kernel-debian", "nix/locks/root-", "nix/locks/tools"),
)


def flake_dir() -> Path:
    """A wheel carries the flake inside the package. A checkout has it at the top."""
    installed = PACKAGE / "image/flake"
    return installed if installed.is_dir() else PACKAGE.parents[1]


def read_files(base: Path, *patterns: str) -> dict[str, bytes]:
    paths = (path.relative_to(base) for pattern in patterns for path in base.glob(pattern))
    return {
        str(path): (base / path).read_bytes()
        for path in paths
        if not path.name.startswith(".") and (base / path).is_file()
    }


def list_image_names(roots: Iterable[str], kernels: Collection[str]) -> list[str]:
    kernel_images = (
        name for kernel in KERNELS if kernel in kernels for name in KERNELS[kernel].names
    )
    return [*kernel_images, "agent", *(f"root-{root}" for root in roots)]


@dataclass(frozen=True)
class Recipe:
    # By path in the flake.
    files: dict[str, bytes]

    @classmethod
    def read(cls, policies: Path | None = None) -> Self:
        agent = read_files(PACKAGE, "__init__.py", "guest/**/*.py")
        found = read_files(flake_dir(), "flake.nix", "nix/**/*")
        flake = {path: data for path, data in found.items() if not path.startswith(DECLARED)}
        recipe = cls(flake | {PACKAGE_IN_FLAKE + path: data for path, data in agent.items()})
        for name in recipe.list_movable_locks():
            if policies and (policies / MOVED / f"{name}.lock").exists():
                from casemate.image.locks import ShippedLock

                recipe.files[f"nix/locks/{name}.json"] = ShippedLock(policies, name).pins()
        return recipe

    def matching(self, pattern: str) -> dict[str, bytes]:
        """The files that match, by name without the suffix."""
        paths = map(PurePath, sorted(self.files))
        return {path.stem: self.files[str(path)] for path in paths if path.match(pattern)}

    def roots(self) -> list[str]:
        return list(self.matching("nix/roots/*.toml"))

    def list_movable_locks(self) -> list[str]:
        """The locks that a policy directory can override, each named after its image."""
        kernels = (images.kernel for images in KERNELS.values())
        return [*kernels, *self.image_names(self.roots(), kernels=())]

    def image_names(self, roots: Iterable[str], kernels: Collection[str] = (MINIMAL,)) -> list[str]:
        """Every image that guests with these roots and kernels need."""
        wanted, known = sorted(set(roots)), self.roots()
        for root in wanted:
            if root not in known:
                raise CasemateError(f"there is no image {root!r}; choose from: {', '.join(known)}")
        return list_image_names(wanted, kernels)

    def key(self, name: str) -> str:
        """Changes whenever the image might. Whether it really does is for Nix to say."""
        digest = hashlib.sha256()
        ignored: tuple[str, ...] = () if name == "agent" else (PACKAGE_IN_FLAKE,)
        if name == KERNELS[MINIMAL].kernel:
            ignored += _NOT_KERNEL_INPUTS
        for path, data in sorted(self.files.items()):
            if not path.startswith(ignored):
                digest.update(f"{path}\0{len(data)}\0".encode() + data)
        return f"{name}.{digest.hexdigest()[:32]}"

    def write(self, directory: Path) -> None:
        for path, data in self.files.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_bytes(data)
