"""Answers "may this profile reach this URL?" as the broker would, with no network."""

from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from casemate.base.errors import CasemateError
from casemate.base.kernels import DEBIAN
from casemate.policy import packages, providers
from casemate.policy.addresses import address_refusal
from casemate.policy.compiled import Tenant
from casemate.policy.egress import DEFAULT_PORTS
from casemate.policy.hosts import typed_host
from casemate.policy.matcher import Decision, Matcher
from casemate.policy.mcp import CALL
from casemate.policy.presets import READ_ONLY
from casemate.policy.problems import Invalid, show, suggest
from casemate.policy.workspace_access import explain_mount

# Each scheme's protocol and usual port. The database schemes let a connection string be pasted.
SCHEMES: dict[str, tuple[str, int | None]] = {
    **{scheme: (scheme, port) for scheme, port in DEFAULT_PORTS.items()},
    "wss": ("https", 443),
    "ws": ("http", 80),
    "tcp": ("tcp", None),
    "ssh": ("tcp", 22),
    "postgres": ("tcp", 5432),
    "postgresql": ("tcp", 5432),
    "mysql": ("tcp", 3306),
    "redis": ("tcp", 6379),
}
PASSTHROUGH = (
    "with `passthrough` the broker checks only the TLS server name, port and address. It cannot "
    "check Host, so a shared front end may serve any of its sites. It cannot limit methods or "
    "paths, log requests, attach credentials, search replies for secrets or meter spend"
)
# What each kernel exposes to guest code that the minimal kernel does not.
_KERNEL_ADDITIONS = {
    DEBIAN: "io_uring, BPF, user namespaces, nf_tables, FUSE and more, with their CVEs",
}
# All printable ASCII: clients encode only spaces and what is not ASCII.
_SENT_AS_IS = "".join(map(chr, range(0x21, 0x7F)))


@dataclass(frozen=True)
class Explanation:
    decision: Decision
    notes: tuple[str, ...] = ()


def describe_kernel(name: str) -> str:
    """Return the kernel's name, with what it adds to the minimal kernel."""
    return f"{name}, which adds {_KERNEL_ADDITIONS[name]}" if name in _KERNEL_ADDITIONS else name


def _split(url: str) -> tuple[str, str, int, str]:
    """The protocol, host, port and request target. With no scheme, it is https."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url.partition("?")[0] else f"https://{url}")
        given = parts.port
    except ValueError as error:
        raise CasemateError("the URL's host or port is malformed") from error
    if parts.scheme not in SCHEMES:
        hint = suggest(parts.scheme, SCHEMES)
        raise CasemateError(f"unknown scheme {show(parts.scheme)}; {hint}")
    protocol, usual = SCHEMES[parts.scheme]
    port = usual if given is None else given
    if not parts.hostname or "\\" in parts.netloc or not url.isprintable() or not port:
        raise CasemateError("expected a URL such as https://HOST/PATH or tcp://HOST:PORT")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return protocol, parts.hostname, port, quote(target, safe=_SENT_AS_IS)


def explain(
    tenant: Tenant,
    profile_name: str,
    url: str,
    method: str = "GET",
    *,
    frozen: bool = False,
    tool: str | None = None,
) -> Explanation:
    matcher = Matcher(tenant, profile_name, frozen=frozen)
    if url.startswith("workspace:"):
        return Explanation(*explain_mount(tenant, profile_name, url.partition(":")[2]))
    protocol, host, port, target = _split(url)
    method = "POST" if tool else method
    try:
        host = typed_host(host)
    except Invalid as error:
        return Explanation(Decision(False, str(error)))
    if protocol == "tcp" and matcher.handling(host, port) == "postgres":
        protocol = "postgres"
    decision = matcher.decide(protocol, host, port, method.upper(), target)
    if not decision.rule:
        return Explanation(decision)
    if url.strip().lower().startswith(("ws://", "wss://")):
        rules = matcher.rules(host, port)
        cause = providers.find_websocket_refusal(tenant, profile_name, rules, frozen=frozen)
        if cause := cause or decision.no_websocket:
            return Explanation(Decision(False, cause))
    if tool and decision.mcp and (reason := decision.mcp.refusal(CALL, tool, decision.read_only)):
        return Explanation(Decision(False, f"{decision.reason}, but {reason}", decision.rule))
    fixed = tenant.upstream.addresses.get(host, ())
    refusals = [address_refusal(address, decision.networks) for address in fixed]
    if refusals and all(refusals):
        reason = f"{decision.reason}, but by `upstream.addresses` {refusals[0]}"
        return Explanation(Decision(False, reason, decision.rule))
    notes = [PASSTHROUGH] if decision.rule.passthrough else []
    if gate := decision.mcp:
        tools = [name for name in gate.tools if not gate.refusal(CALL, name, decision.read_only)]
        notes.append(f"only MCP passes, and it may call these tools: {', '.join(tools) or 'none'}")
    elif tool:
        notes.append("the rule has no `mcp`, so any tool can be called")
    if decision.rule.template:
        notes.append("whatever user and database it names, a sandbox gets its own role and copy")
    credential = tenant.credentials[decision.credential] if decision.credential else None
    if credential and credential.metered and method.upper() not in READ_ONLY:
        notes.append(providers.describe_provider_access(credential))
        operation = providers.find_route(credential, method.upper(), target).operation
        is_capped = tenant.profile(profile_name).limits.spend is not None
        if is_capped and operation is providers.Operation.INFERENCE:
            notes.append("the model must have a price, and the call must fit in `limits.spend`")
        if decision.read_only and credential.provider_tools:
            notes.append(f"{decision.read_only}, so the provider may run only tools that read")
    if credential and credential.preset == "github" and target.endswith("/git-receive-pack"):
        notes.append(f"it may push these branches: {', '.join(credential.branches) or 'none'}")
    if credential and credential.preset == "github" and target.endswith("/lfs/objects/batch"):
        notes.append("an upload needs one of the credential's `branches`, and is not a read")
    if package := packages.find_package(decision.gates, target):
        notes += package.list_conditions()
    if decision.rule.credential and not decision.credential:
        notes.append("no credential is attached to TRACE, which would echo it")
    if decision.networks and not fixed:
        networks = ", ".join(map(str, decision.networks))
        notes.append(f"the name must resolve to a public address or to one in {networks}")
    return Explanation(decision, tuple(notes))
