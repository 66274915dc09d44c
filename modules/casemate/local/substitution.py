"""Decides when a local host boots Debian's kernel, so that `up` need not compile one."""

import os
from pathlib import Path

from casemate.base.kernels import DEBIAN, DEBIAN_MIN_MEMORY, KERNELS, MINIMAL
from casemate.image.build import find_kernel
from casemate.local import offer
from casemate.local.files import LocalLayout
from casemate.policy.compiled import Tenant


def select_kernels(policies: Path, tenant: Tenant) -> set[str]:
    """The kernels to give the tenant's local host: those declared, or else Debian's alone.

    A host's monitor is unknown until it has first started. One that turns out to have KVM boots
    no substitute, and from then on gets the declared kernels. Nor does a host go back from the
    minimal kernel, which would put its saved sandboxes on a replaced one.
    """
    layout = LocalLayout.of(tenant.name)
    may_substitute = (
        MINIMAL in tenant.kernels
        and "firecracker" not in (os.environ.get(offer.VARIABLE), layout.read_monitor())
        and KERNELS[MINIMAL].kernel not in layout.list_published_images()
        and all(profile.memory >= DEBIAN_MIN_MEMORY for profile in tenant.profiles.values())
        and not find_kernel(MINIMAL, policies)
    )
    return {DEBIAN} if may_substitute else tenant.kernels
