"""What the host commands print for a tenant's own servers."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from casemate.base.errors import CasemateError, Finding
from casemate.base.files import write_atomic
from casemate.base.home import private_dir
from casemate.base.kernels import MINIMAL
from casemate.base.text import printable
from casemate.cli.common import note, print_json, print_table, say

if TYPE_CHECKING:
    from casemate.host.servers import Servers

Reports = list[dict[str, Any]]


def _servers(policies: Path, tenant: str) -> "Servers":
    from casemate.host.servers import Servers
    from casemate.policy.load import load

    return Servers(policies, load(policies), tenant, note)


def _raise_errors(reports: Reports) -> None:
    if failed := [report for report in reports if "error" in report]:
        kind = Finding if any(report["exit_status"] == 1 for report in failed) else CasemateError
        raise kind("\n".join(f"{report['server']}: {report['error']}" for report in failed))


def trust_file(policies: Path, tenant: str) -> Path:
    """SSL_CERT_FILE replaces the system's roots, which a program's other calls still need."""
    from casemate.base.trust import find_system_roots
    from casemate.release.authority import certificate_path

    roots = system.read_bytes() if (system := find_system_roots()) else b""
    path = private_dir("trust") / f"{tenant}.pem"
    write_atomic(path, certificate_path(policies, tenant).read_bytes() + roots)
    return path


def confirm(effect: str) -> None:
    if not sys.stdin.isatty():
        raise CasemateError(f"this {effect}; add --yes to go ahead")
    typer.confirm(f"This {effect}. Go ahead?", abort=True, err=True)


def up(
    policies: Path, tenant: str, *, dry: bool, yes: bool, as_json: bool, forget: Sequence[str] = ()
) -> None:
    from casemate.response.vacancy import Vacancy

    servers = _servers(policies, tenant)
    if not (dry or yes):
        confirm(f"deploys to the servers of {tenant} (--local would serve on this machine)")
    reports = servers.up(Vacancy(policies, tenant), dry=dry, forget=forget)
    ready = [report for report in reports if report.get("state") == "ready"]
    for report in ready:
        urls = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL"), report["url"])
        report["environment"] = {**urls, "SSL_CERT_FILE": str(trust_file(policies, tenant))}
    for report in reports:
        server, reasons = report["server"], report.get("not_applied", {})
        for reason in dict.fromkeys(reasons.values()):
            names = ", ".join(name for name in reasons if reasons[name] == reason)
            note(f"{server}: not applied, since {reason}: {names}")
        if report.get("changes") == [] and "not_applied" in report:
            note(f"{server}: no changes")
        if dry and not as_json:
            for change in report.get("changes", ()):
                say(f"{server}: would change {change}")
    if as_json:
        print_json(reports)
    elif ready:
        for report in ready:
            # A shell evaluates this, and a line break would end the comment.
            profiles = ", ".join(report["profiles"])
            say(printable(f"# {report['server']} is ready, with profiles: {profiles}"))
            # Any server answers for all of them.
            prefix = "" if report is ready[0] else "# "
            for name, value in report["environment"].items():
                say(f"{prefix}export {name}={shlex.quote(value)}")
        say(f"# For E2B_API_KEY: casemate key create {tenant}/NAME && casemate up {tenant}")
    _raise_errors(reports)


def status(policies: Path, tenant: str, *, as_json: bool) -> None:
    print_status(_servers(policies, tenant).status(), as_json=as_json)


def describe_kernels(report: dict[str, Any]) -> str:
    # A host on an earlier release reports `kernel` alone.
    kernels = report.get("kernels") or {MINIMAL: report.get("kernel")}
    return ", ".join(f"{name} {each['version']}" for name, each in kernels.items() if each)


def print_kernels(reports: Reports, host: str = "server") -> None:
    """What still runs an old guest kernel, and how long the last one took to go."""
    from casemate.policy.units import format_duration

    rows = [
        (each["id"], f"{report[host]}/{each['profile']}", each["state"], each["kernel"])
        for report in reports
        for each in report.get("old_kernels") or ()
    ]
    if rows:
        print()
        print_table(("ON AN OLD KERNEL", "PROFILE", "STATE", "KERNEL"), rows)
    for report in reports:
        if done := report.get("patched"):
            unit = 3600 if done["seconds"] > 7200 else 1
            taken = format_duration(max(1, round(done["seconds"] / unit) * unit))
            start = "Debian's fix" if done["fix_known"] else "its replacement came"
            say(f"{report[host]}: kernel {done['old_kernel']} was gone {taken} after {start}")


def print_freezes(reports: Reports, host: str = "server") -> None:
    for report in reports:
        if report.get("frozen"):
            say(f"{report[host]} is frozen; see `casemate freeze {report['tenant']} --status`")


def print_status(reports: Reports, *, as_json: bool) -> None:
    if as_json:
        print_json(reports)
    else:
        rows = (
            (
                each["server"],
                each.get("state", "unknown"),
                each.get("url", ""),
                each.get("monitor", ""),
                describe_kernels(each),
                each.get("policy", "")[:19],
            )
            for each in reports
        )
        print_table(("SERVER", "STATE", "API", "MONITOR", "KERNEL", "POLICY"), rows)
        print_kernels(reports)
        print_freezes(reports)
        for report in reports:
            for fault in report.get("faults", ()):
                say(f"{report['server']}: {fault}")
    _raise_errors(reports)


def down(policies: Path, tenant: str, *, yes: bool) -> None:
    servers = _servers(policies, tenant)
    if not yes:
        confirm(f"ends every sandbox on the servers of {tenant}")
    reports = servers.down()
    if stopped := [report["server"] for report in reports if "error" not in report]:
        say(f"Stopped: {', '.join(stopped)}")
    _raise_errors(reports)


def _check_this_host() -> Reports:
    from casemate.host import apply, checks
    from casemate.host.site import SITE

    if not SITE.exists():
        raise CasemateError("this machine is not a deployed host; name a tenant that has `servers`")
    if os.geteuid():
        raise CasemateError("only root can check this host")
    with apply.this_host() as (link, desired):
        results = [asdict(each) for each in checks.check(link, desired, None)]
        return [{"tenant": desired.tenant.name, "server": desired.host_id, "checks": results}]


def doctor(policies: Path, tenant: str | None, *, as_json: bool) -> None:
    reports = _servers(policies, tenant).check() if tenant else _check_this_host()
    if as_json:
        print_json(reports)
    found = set()
    for report in reports:
        results = report.get("checks", [])
        found |= {each["status"] for each in results}
        rows = [tuple(each.values()) for each in results if each["status"] != "ok"]
        if results and not as_json:
            say(f"{report['server']}: {len(results) - len(rows)} of {len(results)} checks pass")
            if rows:
                print_table(("CHECK", "RESULT", "FOUND"), rows)
    _raise_errors(reports)
    if "drift" in found:
        repair = f"casemate up {tenant}" if tenant else f"{sys.executable} -m casemate.host.apply"
        raise Finding(f"there is drift from the declared state; to repair it, run: {repair}")
    if "fault" in found:
        raise CasemateError("there is no drift, but there are faults that a deploy cannot repair")


def fetch_logs(policies: Path, tenant: str, *, as_json: bool) -> None:
    from casemate.audit.summary import describe

    reports = _servers(policies, tenant).fetch_logs()
    logs = [report["log"] for report in reports if "log" in report]
    if as_json:
        print_json([log.as_json() for log in logs])
    else:
        for log in logs:
            say("\n".join([*describe(log), f"The copy is in {log.log}"]))
    for report in reports:
        if "log" in report and not report["log"].ok:
            report.update(error="the audit log failed verification", exit_status=1)
    _raise_errors(reports)
