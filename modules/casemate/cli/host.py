"""`doctor`, `up`, `status`, `down` and `tour`."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from casemate.base.errors import CasemateError
from casemate.base.home import local_host_dir, local_tenants
from casemate.cli import servers
from casemate.cli.common import Json, Policies, note, policies_dir, print_json, print_table, say

app = typer.Typer()

Tenant = Annotated[str | None, typer.Argument(metavar="[TENANT]", help="Default: every tenant.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]
EMULATED = "QEMU emulates these guests, which is no hardware boundary: use this host for trials."
SUBSTITUTE_KERNEL = (
    "Guests of {tenants} boot Debian's larger kernel, because the minimal one was not built. To "
    "compile it, which takes some minutes, run `casemate image build kernel` and then `up` again."
)


def _local(tenant: str | None) -> list[str]:
    known = local_tenants()
    if tenant and tenant not in known:
        raise CasemateError(f"{tenant} has no local host; there are: {', '.join(known) or 'none'}")
    return [tenant] if tenant else known


def _place(policies: Path, tenant: str) -> str | None:
    """Where the policy puts a tenant: "servers", "hosts", or nowhere."""
    from casemate.policy.load import load_tenant

    found = load_tenant(policies, tenant)
    return "servers" if found.servers else "hosts" if found.hosts else None


def _remote_place(policies: Path, tenant: str) -> str | None:
    """A local host that is running comes first, since it was started on purpose."""
    if (local_host_dir(tenant) / "run").exists():
        return None
    return _place(policies, tenant) if any(policies.glob(f"tenants/{tenant}.y*ml")) else None


def _warn_of_emulation(reports: list[dict[str, Any]]) -> None:
    if any(report.get("isolation") == "emulated" for report in reports):
        note(EMULATED)
    if tenants := [report["tenant"] for report in reports if report.get("substitute_kernel")]:
        note(SUBSTITUTE_KERNEL.format(tenants=", ".join(tenants)))


@app.command()
def doctor(
    context: typer.Context,
    tenant: Annotated[
        str | None, typer.Argument(metavar="[TENANT]", help="Check what deploying it needs.")
    ] = None,
    host: Annotated[
        bool, typer.Option("--host", help="Report drift on the tenant's servers, or on this host.")
    ] = False,
    policies: Policies = None,
    as_json: Json = False,
) -> None:
    """Check that this machine can build images and run a host, or check a deployed host.

    Examples:
      casemate doctor
      casemate doctor --host research
    """
    folder = policies_dir(context, policies)
    place = _place(folder, tenant) if tenant else None
    if host or place == "servers":
        servers.doctor(folder, tenant, as_json=as_json)
        return
    if tenant and place == "hosts":
        from casemate.cli import cloud

        results = cloud.doctor(folder, tenant)
    else:
        from casemate.local.doctor import checks

        results = list(checks(folder))
    if as_json:
        print_json([dataclasses.asdict(check) for check in results])
    else:
        verdicts = ["ok" if c.ok else "FAIL" if c.required else "note" for c in results]
        rows = ((c.name, verdict, c.found) for c, verdict in zip(results, verdicts, strict=True))
        print_table(("CHECK", "RESULT", "FOUND"), rows)
        # Outside the table, which would fold a command that is to be copied.
        if remedies := [f"{check.name}: {check.remedy}" for check in results if not check.ok]:
            say("\n".join(["", *remedies]))
    if any(check.required and not check.ok for check in results):
        raise typer.Exit(2)


@app.command()
def up(
    context: typer.Context,
    tenant: Tenant = None,
    local: Annotated[bool, typer.Option("--local", help="Serve on this machine.")] = False,
    dry: Annotated[bool, typer.Option("--dry", help="Show the changes, and make none.")] = False,
    yes: Yes = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="SERVER", help="Give up the data of one that has left the policy."),
    ] = None,
    policies: Policies = None,
    as_json: Json = False,
) -> None:
    """Deploy a tenant to its servers or cloud hosts, or serve it here. Print the SDK's settings.

    Run it again to apply a change of policy. Running sandboxes carry on under the new rules.

    Examples:
      casemate up research --dry
      eval "$(casemate up --local research)"
    """
    folder = policies_dir(context, policies)
    if forget and (local or not tenant or _place(folder, tenant) != "servers"):
        raise CasemateError("--forget is for a tenant's own servers")
    if not local:
        _deploy(folder, tenant, forget or [], dry=dry, yes=yes, as_json=as_json)
        return
    if dry:
        raise CasemateError("--dry is for servers and cloud hosts; leave out --local")
    from casemate.local import lifecycle
    from casemate.local.files import LocalLayout

    reports = lifecycle.up(folder, tenant, note)
    for report in reports:
        report["environment"] = LocalLayout.of(report["tenant"]).api().sdk_environment
    _warn_of_emulation(reports)
    if as_json:
        print_json(reports)
        return
    for report in reports:
        say(f"# {report['tenant']} is ready, with profiles: {', '.join(report['profiles'])}")
        for name, value in report["environment"].items():
            say(f"export {name}={shlex.quote(value)}")


def _deploy(
    policies: Path, tenant: str | None, forget: list[str], *, dry: bool, yes: bool, as_json: bool
) -> None:
    if not tenant:
        raise CasemateError("name the tenant to deploy, or add --local to serve on this machine")
    match _place(policies, tenant):
        case "servers":
            servers.up(policies, tenant, dry=dry, yes=yes, as_json=as_json, forget=forget)
        case "hosts":
            from casemate.cli import cloud

            cloud.up(policies, tenant, dry=dry, yes=yes, as_json=as_json)
        case _:
            raise CasemateError(f"{tenant} has no `servers` or `hosts`; list some, or add --local")


@app.command()
def status(
    context: typer.Context, tenant: Tenant = None, policies: Policies = None, as_json: Json = False
) -> None:
    """Show the local hosts and their sandboxes, or the hosts of the tenant named.

    Example: casemate status --json
    """
    if tenant and (place := _remote_place(folder := policies_dir(context, policies), tenant)):
        from casemate.cli import cloud

        (servers if place == "servers" else cloud).status(folder, tenant, as_json=as_json)
        return
    from casemate.local import hosts
    from casemate.local.files import LocalLayout

    reports = [hosts.status(LocalLayout.of(name)) for name in _local(tenant)]
    if as_json:
        print_json(reports)
    elif not reports:
        say("There is no local host. Start one with: casemate up --local")
    else:
        _print_status(reports)


def _print_status(reports: list[dict[str, Any]]) -> None:
    rows, sandboxes, faults = [], [], []
    for report in reports:
        name, running = report["tenant"], report.get("sandboxes", [])
        monitor = f"{report['monitor']} ({report['isolation']})" if "monitor" in report else ""
        policy = report.get("policy", "")[:19]
        url, kernels = report.get("url", ""), servers.describe_kernels(report)
        rows.append((name, report["state"], url, monitor, kernels, policy, len(running)))
        sandboxes += [
            (s["sandboxID"], f"{name}/{s['templateID']}", s["startedAt"][:19], s["endAt"][:19])
            for s in running
        ]
        services, profiles = report.get("services", {}).items(), report.get("profiles", {}).items()
        faults += [f"{name}: the {service} is down" for service, s in services if not s["pid"]]
        faults += [f"{name}/{profile}: {state}" for profile, state in profiles if state != "ready"]
        if report["state"] == "crashed":
            faults.append(f"{name}: nothing keeps its services up; run `up --local` or `down`")
    print_table(("TENANT", "STATE", "API", "MONITOR", "KERNEL", "POLICY", "SANDBOXES"), rows)
    if sandboxes:
        print()
        print_table(("SANDBOX", "PROFILE", "STARTED (UTC)", "ENDS (UTC)"), sandboxes)
    servers.print_kernels(reports, "tenant")
    servers.print_freezes(reports, "tenant")
    for fault in faults:
        say(fault)
    _warn_of_emulation(reports)


@app.command()
def down(
    context: typer.Context,
    tenant: Annotated[
        str | None, typer.Argument(metavar="[TENANT]", help="Default: every local host.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Only on this machine.")] = False,
    delete_project: Annotated[
        str | None,
        typer.Option(
            metavar="PROJECT_ID", help="Delete the tenant's cloud project, with its data."
        ),
    ] = None,
    yes: Yes = False,
    policies: Policies = None,
) -> None:
    """End the sandboxes and stop the hosts. Audit logs stay.

    A named tenant with no local host running is stopped on its servers. Nothing in the cloud is
    touched without --delete-project.

    Examples:
      casemate down research
      casemate down research --delete-project corp-research
    """
    folder = policies_dir(context, policies)
    if delete_project is not None:
        if local or not tenant:
            raise CasemateError("--delete-project needs a tenant's name, and no --local")
        from casemate.cli import cloud

        cloud.down(folder, tenant, delete_project, yes=yes)
        return
    if tenant and not local:
        match _remote_place(folder, tenant):
            case "servers":
                servers.down(folder, tenant, yes=yes)
                return
            case "hosts":
                raise CasemateError(
                    f"{tenant} has no local host running, so nothing was changed. To delete its "
                    f"cloud project: casemate down {tenant} --delete-project PROJECT_ID"
                )
    from casemate.local import lifecycle

    stopped = [name for name in _local(tenant) if lifecycle.down(name, note)]
    say(f"Stopped: {', '.join(stopped)}" if stopped else "Nothing was running.")


@app.command()
def tour() -> None:
    """Show what Casemate does, in a real sandbox on a host of its own.

    Example: casemate tour
    """
    from casemate.local.tour import tour

    tour(say)
