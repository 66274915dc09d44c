"""The guest kernels that a profile can declare, and the images that make up each."""

from collections.abc import Mapping
from typing import NamedTuple


class KernelImages(NamedTuple):
    kernel: str
    initramfs: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in self if name]


MINIMAL, DEBIAN = "minimal", "debian"
KERNELS = {
    MINIMAL: KernelImages("kernel"),
    DEBIAN: KernelImages("kernel-debian", "initramfs-debian"),
}
DEBIAN_MIN_MEMORY = 192 << 20


def select_kernel_images[T](images: Mapping[str, T]) -> dict[str, T]:
    """The kernel binaries among `images`, keyed by kernel name, with the minimal one first."""
    return {name: images[each.kernel] for name, each in KERNELS.items() if each.kernel in images}
