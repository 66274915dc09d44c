"""Decides whether a sandbox may make a classified call."""

from casemate.broker.messages import Refusal
from casemate.broker.models.schema import Classification, Feature
from casemate.policy.compiled import Credential, Tenant
from casemate.policy.hosts import DenyList, covering
from casemate.policy.problems import show
from casemate.policy.provider_access import READ_ONLY_TOOLS, parse_fetch_host

MAX_FETCH_HOSTS = 32


def check_permissions(
    call: Classification, credential: Credential, read_only_cause: str | None
) -> None:
    """Raise `Refusal` for an unclassified field or a tool that is not allowed."""
    for tool in sorted(call.provider_tools):
        if tool not in credential.provider_tools:
            raise Refusal(
                403,
                f"the provider would run the tool {show(tool)}, which is not in the credential's "
                "`provider_tools`",
            )
        if read_only_cause and tool not in READ_ONLY_TOOLS:
            raise Refusal(403, f"{read_only_cause}, and the tool {tool} could change something")
    if call.unclassified:
        raise Refusal(
            403,
            f"the request's {show(call.unclassified[0])} is unclassified; if it cannot make the "
            "provider run or fetch anything, add its name to the credential's `extra_fields`",
        )
    if read_only_cause and Feature.CONVERSATION_WRITE in call.features:
        raise Refusal(403, f"{read_only_cause}, and the call would change a stored `conversation`")


def check_fetch_hosts(
    call: Classification, credential: Credential, tenant: Tenant, profile_name: str
) -> list[str]:
    """Return the hosts that the provider would contact, or raise `Refusal`."""
    if not call.fetch_urls:
        return []
    is_production = tenant.profile(profile_name).production
    forbidden = DenyList(
        (*tenant.guardrails.never_allow, *(() if is_production else tenant.production.hosts))
    )
    hosts: set[str] = set()
    for url in call.fetch_urls:
        # The URL is not repeated, since it may hold a secret.
        if not (host := parse_fetch_host(url)):
            raise Refusal(403, "a URL for the provider must be plain, with a host name and no user")
        if host in hosts:
            continue
        if forbidden.overlap(host):
            raise Refusal(
                403, f"`never_allow` or `production` forbids the provider to fetch {host}"
            )
        if set(credential.provider_fetch_hosts).isdisjoint(covering(host)):
            raise Refusal(
                403,
                f"the provider would contact {host}, which is not in the credential's "
                "`provider_fetch_hosts`",
            )
        hosts.add(host)
        if len(hosts) > MAX_FETCH_HOSTS:
            raise Refusal(403, f"a call may name at most {MAX_FETCH_HOSTS} hosts for the provider")
    return sorted(hosts)
