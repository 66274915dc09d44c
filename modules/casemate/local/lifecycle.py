"""`up --local` and `down`, from the policy folder to a serving host and back."""

from pathlib import Path
from typing import Any

from casemate.audit.pins import verify_local
from casemate.audit.summary import describe
from casemate.base.errors import CasemateError
from casemate.image.tenants import equip
from casemate.image.tools import Progress
from casemate.local import doctor, hosts, offer
from casemate.local.files import LocalLayout
from casemate.local.publish import publish
from casemate.local.substitution import select_kernels
from casemate.policy.compiled import Tenant
from casemate.policy.load import load
from casemate.runtime.release import Artifact

# Each host is five processes and a booted template.
MAX_HOSTS = 8


def up(policies: Path, tenant_name: str | None, progress: Progress) -> list[dict[str, Any]]:
    """Serve one tenant, or each of them, and return the hosts' status once they are ready."""
    policy = load(policies, tenant_name)
    tenants = [policy.tenant(tenant_name)] if tenant_name else list(policy.tenants.values())
    if not 1 <= len(tenants) <= MAX_HOSTS:
        raise CasemateError(f"{policies} has {len(tenants)} tenants; name the one to serve")
    doctor.require_host(policies, tenants)
    monitor = offer.make(progress, policies)
    layouts = [LocalLayout.of(tenant.name) for tenant in tenants]
    # A second pass builds the declared kernels for hosts that turned out to have KVM.
    while _start_hosts(policies, tenants, monitor, progress):
        progress("KVM works, so guests run only the declared kernel. Compiling takes some minutes.")
    with hosts.exclusive():
        reports = [hosts.wait_until_ready(layout) for layout in layouts]
    for layout in layouts:
        _checkpoint(layout, progress)
    for report in reports:
        if monitor.wanted not in ("auto", report["monitor"]):
            raise CasemateError(
                f"{report['tenant']} already runs on {report['monitor']}, and {offer.VARIABLE} "
                f"asks for {monitor.wanted}. First run: casemate down {report['tenant']}"
            )
    return reports


def _start_hosts(
    policies: Path, tenants: list[Tenant], monitor: offer.Offer, progress: Progress
) -> bool:
    """Build, publish and start. True if a host on KVM was given a substitute kernel."""
    kernels = [select_kernels(policies, tenant) for tenant in tenants]
    equipped = [
        equip(policies, tenant, progress, kernels=names)
        for tenant, names in zip(tenants, kernels, strict=True)
    ]
    needs_declared_kernel = False
    with hosts.exclusive():
        for (tenant, built), names in zip(equipped, kernels, strict=True):
            images = {name: Artifact(path=i.path, sha256=i.sha256) for name, i in built.items()}
            substituted = names != tenant.kernels
            layout = publish(policies, tenant, images, substitute_kernel=substituted)
            if hosts.start(layout, monitor):
                progress(f"Starting the host of {tenant.name}")
            needs_declared_kernel |= substituted and layout.read_monitor() == "firecracker"
    return needs_declared_kernel


def down(tenant: str, progress: Progress) -> bool:
    """False if nothing was running."""
    layout = LocalLayout.of(tenant)
    with hosts.exclusive():
        stopped = hosts.stop(layout)
    if stopped and any(layout.log.glob("*")):
        _checkpoint(layout, progress)
    return stopped


def _checkpoint(layout: LocalLayout, progress: Progress) -> None:
    """Keep the log's key and latest record where the host cannot reach them."""
    report = verify_local(layout.tenant)
    if not report.ok:
        progress("\n".join(describe(report)))
