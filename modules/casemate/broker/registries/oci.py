"""Pulls from an OCI registry. The broker obtains each token, for one repository, and keeps it."""

import asyncio
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import parse_qsl, urlencode

import orjson

from casemate.broker import caps
from casemate.broker.messages import Body, Fields, Refusal, Response, size_of
from casemate.broker.registries import redirects
from casemate.broker.registries.context import JSON_TYPE, GateContext, Reply, Withheld, build_reply
from casemate.broker.rulebook import Permit, Route, Site
from casemate.broker.scrub import Scrubbed, Scrubber
from casemate.policy.egress import endpoint, format_site_keys
from casemate.policy.registries.base import RouteKind
from casemate.policy.registries.oci import AUTH_PRESET

MAX_TOKEN_REPLY_BYTES = 64 << 10
# In seconds. The default is the token specification's.
_DEFAULT_TOKEN_LIFETIME = 60
_MAX_TOKEN_LIFETIME = 3600
_PARAMETER = re.compile(r'[ ,](realm|service)=(?:"([^"]{0,2048})"|([^", ]{1,2048}))', re.IGNORECASE)


@dataclass(frozen=True)
class PullToken:
    # Empty if the registry asked for no token.
    value: bytes = field(default=b"", repr=False)
    scrubber: Scrubber | None = None


def parse_challenge(header: str) -> tuple[str, str] | None:
    """Return the realm and the service of a Bearer challenge. Its scope is ignored."""
    scheme = re.search(r"(?:^|,) ?bearer(?= )", header, re.IGNORECASE)
    matches = _PARAMETER.findall(header[scheme.end() :]) if scheme else []
    parameters = {name.lower(): quoted or bare for name, quoted, bare in reversed(matches)}
    realm = parameters.get("realm")
    return (realm, parameters.get("service", "")) if realm else None


def parse_token_reply(body: bytes) -> tuple[bytes, float]:
    """Return the token and its lifetime in seconds. Raises `ValueError`."""
    reply = orjson.loads(body)
    token = isinstance(reply, dict) and (reply.get("token") or reply.get("access_token"))
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise ValueError("the reply has no valid `token`")
    lifetime = reply.get("expires_in")
    if not isinstance(lifetime, int | float) or lifetime <= 0:
        lifetime = _DEFAULT_TOKEN_LIFETIME
    return token.encode(), min(lifetime, _MAX_TOKEN_LIFETIME)


async def _send_request(
    context: GateContext, route: Route, method: str, target: str, fields: Fields, **grounds: object
) -> tuple[Response, bytes]:
    """Send a request whose reply stays in the broker.

    It bypasses the scrubber, which would overwrite a token that is derived from the secret.
    """
    sandbox, site = context.out.sandbox, route.site
    host = endpoint(*site).partition("//")[2].encode()
    fields = [(b"Host", host), (b"User-Agent", b"casemate"), *fields]
    sandbox.meter.admit(len(target) + size_of(fields), 0)
    facts = context.facts | site._asdict() | {"method": method, "target": target}
    grounds |= {"verdict": "allow", "rule": context.package.gate.index.origin}
    await sandbox.ledger.allow("net.request", facts, grounds)
    call, _ = await sandbox.upstreams.dial(route, False)
    try:
        async with asyncio.timeout(caps.DIAL_TIME):
            call.begin(method, target, fields, 0)
            await call.send(b"", [])
            response, body = await call.response(), b""
            while method == "GET" and call.body.trailers is None:
                body += await call.body.read()
                if len(body) > MAX_TOKEN_REPLY_BYTES:
                    raise Refusal(502, f"{site.host} sent over {MAX_TOKEN_REPLY_BYTES} bytes")
            return response, body
    except OSError:
        # The error's text could quote the reply, and so the secret.
        raise Refusal(502, f"{site.host} sent no valid reply to the broker") from None
    finally:
        call.close()


def _get_token_route(context: GateContext, permit: Permit, site: Site) -> Route:
    """The registry chooses the token service, so the policy must name that host."""
    rulebook, name = permit.rulebook, permit.decision.credential
    route: Route = permit
    if site != permit.site:
        rules = rulebook.tenant.profile(context.out.sandbox.profile).egress
        auth_rules = (rule for rule in rules if rule.preset == AUTH_PRESET)
        rule = next((r for r in auth_rules if (r.protocol, r.host, r.port) == site), None)
        if rule is None:
            keys = f"{{{format_site_keys(*site)}, preset: {AUTH_PRESET}}}"
            raise Withheld(
                f"the registry's tokens come from {site.host}; `egress` would need {keys}"
            )
        route = rulebook.route(site, rule.networks)
    is_bound = name and rulebook.tenant.credentials[name].bound_to(site.host)
    if name and not (is_bound and site.scheme == "https"):
        raise Withheld(
            f"the registry's tokens come from {endpoint(*site)}; the credential {name} goes there "
            "only over https, and only if its `host` names that host"
        )
    return route


async def _request_token(context: GateContext, permit: Permit) -> tuple[PullToken, float]:
    target = context.out.target
    probe, _ = await _send_request(context, permit, "HEAD", target, [])
    challenge = parse_challenge(probe.get(b"www-authenticate").decode("latin-1"))
    if probe.status != 401 or challenge is None:
        return PullToken(), _DEFAULT_TOKEN_LIFETIME
    site, target = redirects.resolve_url(permit.site, target, challenge[0])
    route = _get_token_route(context, permit, site)
    # Like other clients, keep the realm's own parameters and omit an empty `service`.
    path, _, realm_query = target.partition("?")
    query = {name: value for name, value in parse_qsl(realm_query) if name != "scope"}
    if challenge[1]:
        query["service"] = challenge[1]
    query["scope"] = f"repository:{context.package.name}:pull"
    target = f"{path}?{urlencode(query)}"
    if not re.fullmatch(r"[!-~]+", target):
        raise Refusal(502, f"{permit.site.host} named a malformed token URL")
    fields, name = [permit.field] if permit.field else [], permit.decision.credential
    response, body = await _send_request(context, route, "GET", target, fields, credential=name)
    if response.status != 200:
        reason = f"{site.host} answered {response.status} when asked for a pull token"
        raise Refusal(403 if response.status in (401, 403, 404) else 502, reason)
    try:
        token, lifetime = parse_token_reply(body)
    except ValueError:
        raise Refusal(502, f"{site.host} sent no usable pull token") from None
    return PullToken(token, Scrubber([token]) if name else None), lifetime


def _filter_response(
    context: GateContext, key: Hashable, token: PullToken, response: Response, body: Body
) -> Body:
    if response.status == 401:
        # The client must not start its own login. The next request obtains a new token.
        response.drop(b"www-authenticate")
        context.cache.discard(key)
    if token.scrubber is None:
        return body
    response.phrase, response.fields = token.scrubber.clean_head(response.phrase, response.fields)
    return Scrubbed(body, token.scrubber) if response.status >= 300 else body


async def handle_request(context: GateContext) -> Reply | None:
    out, package = context.out, context.package
    if package.gate.preset is None:
        return None
    if package.kind is RouteKind.CONFIG:
        # With a 200 here, clients send no credentials of their own.
        reply = build_reply(JSON_TYPE, b"{}")
        reply.fields.append((b"Docker-Distribution-API-Version", b"registry/2.0"))
        return reply
    permit = out.sandbox.judge(out.ask)
    key = "oci", permit.site, package.name, permit.decision.credential
    if permit.decision.credential and not permit.field:
        # The credential is minted or signed, and the registry accepts it directly.
        token = PullToken()
    elif (token := context.cache.get(key)) is None:
        token, lifetime = await _request_token(context, permit)
        context.cache.put(key, token, lifetime * 0.75, 100 + len(token.value))
    if token.value:
        out.drop(b"authorization")
        out.fields = [field for field in out.fields if field != permit.field]
        out.fields.append((b"Authorization", b"Bearer " + token.value))
    context.response_filters.append(partial(_filter_response, context, key, token))
    return None
