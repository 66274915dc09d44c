"""What the operator's side of `up --local` knows about the monitor. Root makes the choice."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from casemate.base.errors import CasemateError
from casemate.base.home import private_dir
from casemate.firecracker import install

VARIABLE = "CASEMATE_MONITOR"
# A machine with no way to the release would otherwise wait for it at each `up`.
RETRY_SECONDS = 86400


class Offer(NamedTuple):
    """Strings, since they go to root as arguments."""

    wanted: str
    # The directory that holds Firecracker, or else why there is none.
    programs: str = ""
    lack: str = ""


def wanted() -> str:
    value = os.environ.get(VARIABLE) or "auto"
    if value not in ("auto", "firecracker", "qemu"):
        raise CasemateError(f"{VARIABLE} is {value!r}; use auto, firecracker or qemu")
    return value


def lack_of_kvm() -> str:
    """Empty where KVM may work. Only a probe, which needs root, shows that it does."""
    if not Path("/dev/kvm").exists():
        return "there is no /dev/kvm"
    if not re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        return "the processor offers no hardware virtualization"
    return ""


def make(progress: Callable[[str], None], policies: Path | None = None) -> Offer:
    mode = wanted()
    if mode == "qemu":
        return Offer(mode)
    if programs := install.at_hand(policies):
        return Offer(mode, str(programs.absolute()))
    if lack := lack_of_kvm():
        return Offer(mode, lack=lack)
    failed = private_dir("hosts") / ".no-firecracker"
    if mode == "auto" and failed.exists() and time.time() - failed.stat().st_mtime < RETRY_SECONDS:
        return Offer(mode, lack=failed.read_text())
    try:
        return Offer(mode, str(install.download(progress, policies)))
    except CasemateError as error:
        failed.write_text(str(error))
        return Offer(mode, lack=str(error))
