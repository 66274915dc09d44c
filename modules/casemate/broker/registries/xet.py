"""Downloads from a hub's Xet storage. The broker keeps the access token.

The sandbox gets a placeholder that names the hub's token route. Each use of it is authorized
again as a request to that route, so it opens nothing that the current policy refuses.
"""

import re
import time
from dataclasses import dataclass, field

import orjson

from casemate.broker.messages import Refusal
from casemate.broker.registries import redirects
from casemate.broker.registries.context import (
    JSON_TYPE,
    Document,
    GateContext,
    RegistryError,
    Reply,
    Withheld,
    build_reply,
)
from casemate.broker.rulebook import Ask, Site
from casemate.policy.egress import endpoint
from casemate.policy.packages import find_package
from casemate.policy.registries.base import RouteKind

TOKEN_HEADER = b"x-xet-access-token"
_PLACEHOLDER_PREFIX = "casemate:"
_PLACEHOLDER_LIFETIME = 3600
_MAX_TOKEN_TTL = 600
_EXPIRY_MARGIN = 30


@dataclass(frozen=True)
class XetToken:
    site: Site
    value: str = field(repr=False)


async def get_token(context: GateContext, target: str) -> XetToken:
    """Return the read token that the hub issues at `target`, and the site that accepts it."""
    token: XetToken | None = context.cache.get(("xet", target))
    if token:
        return token
    document = await context.fetch_document(target)

    def parse_token() -> tuple[str, str, float]:
        grant = orjson.loads(document.body)
        if not re.fullmatch(r"[!-~]{1,16384}", grant["accessToken"]):
            raise ValueError("`accessToken` is not a valid header value")
        return str(grant["casUrl"]), grant["accessToken"], float(grant["exp"])

    url, value, expiry = await context.run_parser(parse_token)
    token = XetToken(redirects.resolve_url(context.registry_site, target, url)[0], value)
    context.require_rule(token.site)
    ttl = min(expiry - time.time() - _EXPIRY_MARGIN, _MAX_TOKEN_TTL)
    context.cache.put(("xet", target), token, ttl, 1 + len(value) // 100)
    return token


def build_placeholder_reply(token: XetToken, target: str) -> Reply:
    url, placeholder = endpoint(*token.site), _PLACEHOLDER_PREFIX + target.partition("?")[0]
    expiry = int(time.time()) + _PLACEHOLDER_LIFETIME
    body = orjson.dumps({"casUrl": url, "accessToken": placeholder, "exp": expiry})
    reply = build_reply(JSON_TYPE, body)
    reply.fields.append((b"X-Xet-Cas-Url", url.encode()))
    reply.fields.append((b"X-Xet-Access-Token", placeholder.encode()))
    reply.fields.append((b"X-Xet-Token-Expiration", b"%d" % expiry))
    return reply


def read_placeholder(context: GateContext) -> tuple[GateContext, str]:
    """Authorize the token route that the placeholder names. Return its context and target."""
    authorization = context.out.request.get(b"authorization").decode("latin-1")
    prefix, _, target = authorization.partition(_PLACEHOLDER_PREFIX)
    if prefix == "Bearer " and target.startswith("/"):
        permit = context.out.sandbox.judge(Ask(context.registry_site, "GET", target))
        package = find_package(permit.decision.gates, target)
        if package and package.kind is RouteKind.XET_TOKEN:
            return context.derive_context(package), target
    raise Withheld(f"Xet storage takes only a token from {context.registry_site.host}")


def _list_chunk_urls(document: Document) -> list[str]:
    """Return each `url` value. Their position depends on the version of the API."""
    urls, pending = [], [orjson.loads(document.body)]
    while pending:
        match pending.pop():
            case {"url": str(url)}:
                urls.append(url)
            case dict() as members:
                pending += members.values()
            case list() as items:
                pending += items
    return list(dict.fromkeys(urls))


async def serve_reconstruction(context: GateContext, token: XetToken) -> Reply:
    """Forward the request with the real token, and grant the URLs of the file's chunks."""
    out = context.out
    if token.site != out.ask.site:
        raise Refusal(403, f"the hub's Xet token is for {token.site.host}, not for this host")
    fields = [(b"authorization", f"Bearer {token.value}".encode())]
    if byte_range := out.request.get(b"range"):
        fields.append((b"range", byte_range))
    try:
        document = await context.fetch_document(out.target, site=token.site, fields=fields)
    except RegistryError as error:
        # An error's headers or body could repeat the token.
        return Reply([], b"", error.reply.status, b"Xet Error")
    for url in await context.run_parser(lambda: _list_chunk_urls(document)):
        await out.sandbox.turns.take()
        context.grant_url(url)
    return build_reply(JSON_TYPE, document.body)
