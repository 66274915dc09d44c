"""Checks that this machine can build images and run a local host."""

import functools
import os
import platform
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from casemate.base.checks import Check
from casemate.base.errors import CasemateError
from casemate.base.home import cache_dir, home
from casemate.base.kernels import KERNELS, MINIMAL
from casemate.firecracker import install, pin
from casemate.image import build
from casemate.image.declared import check_locks
from casemate.image.tenants import is_built
from casemate.linux import cgroups, tools
from casemate.local import hosts, offer, software
from casemate.local.substitution import select_kernels
from casemate.policy.compiled import Tenant
from casemate.policy.load import load

# Free disk that a host needs to create sandboxes, that any build needs, and that a compile adds.
HOST_GIB, BUILD_GIB, COMPILE_GIB = 2, 2, 2


def _check_firecracker(policies: Path | None) -> Check:
    remedy = "guests are emulated without it; see docs/firecracker.md"
    try:
        mode = offer.wanted()
        pinned = pin.read_effective_pin(policies)
        programs = install.at_hand(policies) if mode != "qemu" else None
    except CasemateError as error:
        return Check("firecracker", False, str(error), "correct the setting, or remove it")
    if required := mode == "firecracker":
        remedy = f"unset {offer.VARIABLE} to emulate guests"
    try:
        if lack := f"{offer.VARIABLE} is qemu" if mode == "qemu" else offer.lack_of_kvm():
            raise CasemateError(lack)
        found = f"{pin.format_version(pinned.version)}, which `up` will download"
        if programs:
            found = f"{pin.format_version(install.version(programs))} in {programs}"
    except CasemateError as error:
        return Check("firecracker", False, str(error), remedy, required)
    return Check("firecracker", True, found, remedy, required)


def _list_missing_build_packages() -> Iterator[str]:
    from casemate.image.mirrors import Mirrors

    if not shutil.which("nix"):
        yield "nix-bin"
    try:
        Mirrors().of("main")
    except CasemateError:
        yield "python-apt-common"


def _check_packages(*, building: bool, emulating: bool) -> Check:
    """All that is missing at once, so that one command installs it."""
    missing = [
        package
        for program, package in tools.PACKAGES.items()
        if not tools.find(program) and (emulating or not program.startswith("qemu"))
    ]
    if building:
        missing += _list_missing_build_packages()
    command = " ".join(["sudo apt-get install --no-install-recommends", *sorted(missing)])
    found = f"{len(missing)} missing" if missing else "all installed"
    return Check("packages", not missing, found, f"sudo apt-get update && {command}")


def _find_existing_ancestor(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _check_home() -> Check:
    directory = _find_existing_ancestor(home() / "hosts")
    writable = directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)
    found = str(home()) if writable else f"{directory} is not a writable directory"
    return Check("home", writable, found, "correct its owner or mode, or set CASEMATE_HOME")


def _check_disks(build_gib: int) -> Iterator[Check]:
    """One check for each file system that the home or, for a build, the cache is on."""
    required_gib, paths = Counter[int](), dict[int, Path]()
    for path, gib in ((home(), HOST_GIB), (cache_dir(), build_gib)):
        if gib:
            device = _find_existing_ancestor(path).stat().st_dev
            required_gib[device] += gib
            paths.setdefault(device, path)
    for device, path in paths.items():
        free_gib = shutil.disk_usage(_find_existing_ancestor(path)).free >> 30
        variable = "CASEMATE_HOME" if path == home() else "CASEMATE_CACHE"
        remedy = f"free {required_gib[device]} GiB there, or set {variable}"
        yield Check(
            "disk", free_gib >= required_gib[device], f"{free_gib} GiB free for {path}", remedy
        )


def _estimate_build_gib(policies: Path | None, tenants: Sequence[Tenant], *, kvm: bool) -> int:
    """The disk space that `up` needs to build images, or 0 if it will build none."""
    if not (policies and tenants):
        kernel_built = any(build.find_kernel(name, None) for name in KERNELS)
        return 0 if kernel_built else BUILD_GIB
    gib = 0
    for tenant in tenants:
        kernels = select_kernels(policies, tenant)
        required = tenant.kernels if kvm else kernels
        if MINIMAL in required and not build.find_kernel(MINIMAL, policies):
            return BUILD_GIB + COMPILE_GIB
        if not is_built(policies, tenant, kernels):
            gib = BUILD_GIB
    return gib


def _check_machine(build_gib: int, firecracker: Check) -> Iterator[Check]:
    root = "root" if os.geteuid() == 0 else shutil.which("sudo")
    yield Check("privilege", bool(root), root or "no sudo", "install sudo, or run as root")
    yield firecracker
    yield _check_packages(building=bool(build_gib), emulating=not firecracker.ok)
    closed = software.unreadable()
    found = f"other users cannot read {closed}" if closed else str(software.PACKAGE)
    remedy = f"the services run as their own users: chmod -R go+rX {software.installed_in()}"
    yield Check("software", not closed, found, remedy)
    missing = cgroups.missing_controllers()
    found = f"version {cgroups.version()}" + "".join(f", no {name}" for name in missing)
    yield Check("cgroups", not missing, found, "enable the cpu, memory and pids controllers")
    tun = Path("/dev/net/tun").is_char_device()
    yield Check("tun", tun, "/dev/net/tun" if tun else "missing", "sudo modprobe tun")
    yield _check_home()
    yield from _check_disks(build_gib)


def _run_check(name: str, action: Callable[[], None], success: str, remedy: str) -> Check:
    try:
        action()
    except (CasemateError, OSError) as error:
        return Check(name, False, str(error), remedy)
    return Check(name, True, success, remedy)


def _is_failure(check: Check) -> bool:
    return check.required and not check.ok


def _run_checks(policies: Path | None, tenants: Sequence[Tenant], *, full: bool) -> Iterator[Check]:
    """Unless `full`, it skips the slow checks that `up` is about to make in any case."""
    system = f"{platform.system()} {platform.machine()}"
    linux = system == "Linux x86_64"
    yield Check("system", linux, system, "a host needs Linux on x86-64")
    if not linux:
        return
    firecracker = _check_firecracker(policies)
    build_gib = _estimate_build_gib(policies, tenants, kvm=firecracker.ok)
    results = list(_check_machine(build_gib, firecracker))
    yield from results
    if any(map(_is_failure, results)):
        return
    if full or build_gib:
        yield _run_check(
            "host",
            functools.partial(hosts.run_preflight, qemu=not firecracker.ok),
            "the services load, and a sandbox's namespaces, cgroup and rules work",
            "see what a host needs in docs/local.md",
        )
    if full and build_gib:
        success = "the mirror and Nix's sandbox work"
        yield _run_check("build", build.check_builder, success, "see docs/images.md")


def checks(policies: Path | None = None) -> Iterator[Check]:
    """Every check, for the tenants in `policies` if that directory exists."""
    tenants: list[Tenant] = []
    if policies and policies.exists():
        try:
            tenants = list(load(policies).tenants.values())
            check_locks(policies, tenants)
        except CasemateError as error:
            tenants = []
            found = " ".join(str(error).splitlines()[:2])
            yield Check("policy", False, found, "`casemate check` lists every problem")
    yield from _run_checks(policies, tenants, full=True)


def require_host(policies: Path, tenants: Sequence[Tenant]) -> None:
    if failures := list(filter(_is_failure, _run_checks(policies, tenants, full=False))):
        lines = (f"\n  {check.name}: {check.found}; {check.remedy}" for check in failures)
        raise CasemateError("this machine cannot run a host:" + "".join(lines))
