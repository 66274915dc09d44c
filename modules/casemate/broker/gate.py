"""The package gate: dispatches a request to its ecosystem's handler."""

from collections.abc import Awaitable, Callable
from typing import Any

from casemate.broker.collector import Fetch
from casemate.broker.outgoing import Outgoing
from casemate.broker.registries import cargo, go, huggingface, npm, oci, python, redirects
from casemate.broker.registries.context import GateContext, RegistryError, Reply, Withheld
from casemate.policy import packages
from casemate.policy.matcher import Decision
from casemate.policy.registries.base import RouteKind

# A handler returns the reply, or None to forward the request. It raises `Refusal` to deny it.
_HANDLERS: dict[str, Callable[[GateContext], Awaitable[Reply | None]]] = {
    "python": python.handle_request,
    "npm": npm.handle_request,
    "go": go.handle_request,
    "cargo": cargo.handle_request,
    "huggingface": huggingface.handle_request,
    "oci": oci.handle_request,
}


async def check_request(
    out: Outgoing, decision: Decision, facts: dict[str, Any], fetch: Fetch
) -> bool:
    """Apply the package gates. Return whether the request has been answered."""
    if not (package := packages.find_package(decision.gates, out.target)):
        return False
    context = GateContext(out, package, facts, fetch)
    try:
        reply = await _run_handler(context)
    except RegistryError as error:
        reply = error.reply
    except Withheld as refusal:
        refusal.ecosystem = package.gate.ecosystem.name
        raise
    if reply is None:
        out.release()
        if package.gate.preset:
            out.watcher = redirects.ResponseWatcher(context.grant_url, context.response_filters)
        return False
    out.client.begin(reply.status, reply.phrase, reply.fields, len(reply.body))
    await out.client.send(b"" if out.ask.method == "HEAD" else reply.body, [])
    return True


async def _run_handler(context: GateContext) -> Reply | None:
    package, gate, out = context.package, context.package.gate, context.out
    grant = redirects.find_grant(context.cache, out.ask.site, out.target)
    is_rewritten = gate.ecosystem.rewrites_requests and gate.preset == gate.index.preset
    if grant and not is_rewritten and package.kind in (RouteKind.FILE, RouteKind.REDIRECT):
        context.record_package(grant.name, grant.version)
        return None
    if package.kind is RouteKind.REDIRECT:
        raise Withheld(f"no response from {gate.index.host} pointed this sandbox to this URL")
    if package.kind is RouteKind.METADATA:
        return None
    return await _HANDLERS[gate.ecosystem.name](context)
