"""Commands that check and question a policy folder."""

from dataclasses import asdict, replace
from typing import Annotated

import typer

from casemate.base.kernels import MINIMAL
from casemate.base.text import printable
from casemate.cli.common import Json, Policies, policies_dir, print_json, split_target

app = typer.Typer()


@app.command()
def check(
    context: typer.Context,
    policies: Policies = None,
    as_json: Json = False,
    write_schema: Annotated[
        bool, typer.Option("--write-schema", help="Also refresh the JSON Schema in schema/.")
    ] = False,
) -> None:
    """Validate the policy and its guardrails. Exits 1 if it has problems, and lists them all.

    Example: casemate check --policies sandboxes/policies
    """
    from casemate.image.declared import check_locks
    from casemate.policy.load import PolicyError, load
    from casemate.policy.notes import notes
    from casemate.policy.problems import count
    from casemate.triage import decisions

    folder = policies_dir(context, policies)
    try:
        policy = load(folder)
        check_locks(folder, list(policy.tenants.values()))
        decisions.read(folder)
    except PolicyError as error:
        if as_json:
            problems = [asdict(problem) for problem in error.problems]
            print_json({"valid": False, "problems": problems, "tenants": {}, "notes": []})
        else:
            # From the working directory, so that terminals and editors can open them.
            for problem in error.problems:
                print(replace(problem, file=str(folder / problem.file)))
            print(count(len(error.problems), "problem"))
        raise typer.Exit(error.exit_status) from None
    if write_schema:
        from casemate.policy.schema import write_schemas

        write_schemas(folder)
    remarks = [remark for tenant in policy.tenants.values() for remark in notes(tenant)]
    if as_json:
        tenants = {
            name: {"digest": tenant.digest, "profiles": sorted(tenant.profiles)}
            for name, tenant in policy.tenants.items()
        }
        print_json({"valid": True, "problems": [], "tenants": tenants, "notes": remarks})
        return
    for remark in remarks:
        print(f"note: {remark}")
    profiles = [p for tenant in policy.tenants.values() for p in tenant.profiles.values()]
    rules = count(sum(len(profile.egress) for profile in profiles), "rule")
    print(f"ok: {count(len(policy.tenants), 'tenant')}, {count(len(profiles), 'profile')}, {rules}")


@app.command()
def explain(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="TENANT/PROFILE")],
    url: Annotated[str, typer.Argument(metavar="URL")],
    method: Annotated[
        str, typer.Option("--method", "-X", metavar="M", help="The HTTP method.")
    ] = "GET",
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="An MCP tool to call.")] = None,
    frozen: Annotated[bool, typer.Option("--frozen", help="As under `casemate freeze`.")] = False,
    policies: Policies = None,
    as_json: Json = False,
) -> None:
    """Say whether a profile may reach a URL, and by which line. Exits 1 if it is denied.

    URL may also be tcp://HOST:PORT, or workspace:NAME. Nothing is looked up or sent.

    Example: casemate explain dev/agent https://api.anthropic.com/v1/messages --method POST
    """
    from casemate.policy.explain import describe_kernel, explain
    from casemate.policy.load import load_tenant

    name, profile = split_target(target, "PROFILE")
    tenant = load_tenant(policies_dir(context, policies), name)
    answer = explain(tenant, profile, url, method, frozen=frozen, tool=tool)
    decision, rule = answer.decision, answer.decision.rule
    kernel = tenant.profile(profile).kernel
    if as_json:
        print_json(
            {
                "allowed": decision.allowed,
                "reason": decision.reason,
                "rule": rule and rule.model_dump(mode="json"),
                "credential": decision.credential,
                "kernel": kernel,
                "notes": answer.notes,
                "policy": tenant.digest,
            }
        )
    else:
        print(printable(f"{'allowed' if decision.allowed else 'denied'}: {decision.reason}"))
        if decision.credential:
            manner = tenant.credentials[decision.credential].manner
            manner = "to make the copy" if rule and rule.template else manner
            print(f"credential: {decision.credential}, {manner}")
        if kernel != MINIMAL:
            print(f"kernel: {describe_kernel(kernel)}")
        for remark in answer.notes:
            print(f"note: {remark}")
    raise typer.Exit(0 if decision.allowed else 1)
