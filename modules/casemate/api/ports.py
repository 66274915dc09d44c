"""A guest's own HTTP and WebSocket servers. A port is private: it takes a token or a link."""

import re
import time
from collections.abc import Container, Mapping
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict
from pydantic import BaseModel, Field
from yarl import URL

from casemate.api import relay, routing
from casemate.api.auth import TRAFFIC, Grant
from casemate.api.context import Context
from casemate.api.errors import parse
from casemate.api.guests import Link, gone
from casemate.crypto.apikeys import digest
from casemate.runtime.ipc import CallError

# The name of a link's query parameter, and of the cookie that it sets.
LINK = "casemate_link"
HEAD_SECONDS = 600
_PROXY_HEADERS = frozenset({"e2b-traffic-access-token", "e2b-sandbox-id", "e2b-sandbox-port"})
# An API key, or a token, which starts with the SHA-256 of its key.
_CREDENTIAL = re.compile("(e2b_[0-9a-f]{40})|([0-9a-f]{64})-[0-9a-f]{64}")
# These would reach past the sandbox's own host name.
_NOT_TO_CALLER = frozenset({"alt-svc", "clear-site-data"})


class NewLink(BaseModel, extra="forbid"):
    port: int = Field(ge=1, le=65535)
    seconds: int = Field(3600, ge=1, le=7 * 24 * 3600)


class _Tunnel(aiohttp.BaseConnector):
    """Gives the HTTP client the one connection that the agent has joined to the port."""

    def __init__(self, link: Link) -> None:
        super().__init__(force_close=True)
        self._link: Link | None = link

    async def _create_connection(self, *_: Any, **__: Any) -> ResponseHandler:
        link, self._link = self._link, None
        if link is None:
            # aiohttp retries an idempotent request if the server closes without a response.
            raise aiohttp.ServerDisconnectedError
        protocol = self._factory()
        link.hand_over(protocol)
        return protocol


def _contains_credential(text: str, key_digests: Container[str]) -> bool:
    return any(
        (digest(api_key) if api_key else key_digest) in key_digests
        for api_key, key_digest in _CREDENTIAL.findall(text)
    )


def _split_cookies(request: web.Request) -> list[str]:
    """`request.cookies` rejects values that browsers accept, such as JSON."""
    lines = request.headers.getall("Cookie", [])
    return [cookie.strip() for line in lines for cookie in line.split(";")]


def _get_link_cookie(request: web.Request) -> str:
    cookies = dict(cookie.partition("=")[::2] for cookie in _split_cookies(request))
    return cookies.get(LINK, "")


def _build_guest_headers(request: web.Request, key_digests: Container[str]) -> CIMultiDict[str]:
    """Remove Casemate's credentials by value, since an application may use the same headers."""
    headers = relay.passable(request.headers)
    headers.popall("Cookie", None)
    if cookies := [
        cookie
        for cookie in _split_cookies(request)
        if cookie.partition("=")[0].strip() != LINK
        and not _contains_credential(cookie, key_digests)
    ]:
        headers["Cookie"] = "; ".join(cookies)
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in _PROXY_HEADERS and not _contains_credential(value, key_digests)
    )


def _build_gateway_error(target: routing.Target, error: CallError) -> web.Response | None:
    """Return the response of E2B's proxy for `error`, if it has one."""
    fields: dict[str, Any]
    if str(error) == str(gone(target.sandbox_id)):
        fields = {"message": "The sandbox was not found"}
    elif "port is not open" in str(error):
        fields = {"message": "The sandbox is running but port is not open", "port": target.port}
    else:
        return None
    return web.json_response({"sandboxId": target.sandbox_id, **fields, "code": 502}, status=502)


def _for_caller(given: Mapping[str, str]) -> CIMultiDict[str]:
    headers: CIMultiDict[str] = CIMultiDict()
    for name, value in relay.passable(given).items():
        if name.lower() == "set-cookie":
            # With a domain, one sandbox could set the cookies of every other.
            value = re.sub(r";\s*domain\s*=[^;]*", "", value, flags=re.IGNORECASE)
        if name.lower() not in _NOT_TO_CALLER:
            headers.add(name, value)
    return headers


class Ports:
    def __init__(self, context: Context) -> None:
        self._context = context

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/sandboxes/{id}/links", self.new_link)]

    async def new_link(self, request: web.Request) -> web.Response:
        """Casemate's own: a URL that opens one port in a browser, for a time."""
        grant, _ = await self._context.find(request)
        new = parse(NewLink, await request.read())
        ends = int(time.time()) + new.seconds
        async with self._context.guests.link(grant) as link:
            await self._context.record(link, "api.link", port=new.port, seconds=new.seconds)
        token = self._context.gate.token(grant, f"link {new.port} {ends}")
        host = f"{new.port}-{grant.sandbox_id}.{routing.domain(request)}"
        return web.json_response(
            {"url": f"{request.scheme}://{host}/?{LINK}={token}.{ends}"}, status=201
        )

    def _grant(self, request: web.Request, target: routing.Target) -> Grant:
        gate, headers = self._context.gate, request.headers
        grant = gate.check(headers.get("E2b-Traffic-Access-Token", ""), target.sandbox_id, TRAFFIC)
        link = request.query.get(LINK) or _get_link_cookie(request)
        token, _, ends = link.partition(".")
        if not grant and re.fullmatch("[0-9]{1,12}", ends) and int(ends) > time.time():
            grant = gate.check(token, target.sandbox_id, f"link {target.port} {ends}")
            # Sandboxes share a site, so SameSite lets one's page send another's cookie.
            foreign = headers.get("Origin", str(request.url.origin())) != str(request.url.origin())
            if foreign or headers.get("Sec-Fetch-Site") == "same-site":
                grant = grant if LINK in request.query else None
        if not grant:
            raise CallError("permission_denied", "this port needs a traffic token or a good link")
        return grant

    async def forward(self, request: web.Request, target: routing.Target) -> web.StreamResponse:
        grant = self._grant(request, target)
        if "Service-Worker" in request.headers:
            raise CallError("permission_denied", "a service worker would see the tokens of links")
        if LINK in request.query:
            # The token moves to a cookie, so that it reaches neither the guest nor a Referer.
            response = web.Response(status=303)
            response.headers["Location"] = str(request.url.without_query_params(LINK))
            response.set_cookie(
                LINK, request.query[LINK], httponly=True, secure=request.secure, samesite="Lax"
            )
            return response
        try:
            return await self._proxy(request, target, grant)
        except CallError as error:
            if (gateway_error := _build_gateway_error(target, error)) is None:
                raise
            return gateway_error

    async def _proxy(
        self, request: web.Request, target: routing.Target, grant: Grant
    ) -> web.StreamResponse:
        async with self._context.guests.link(grant) as link:
            what = {"port": target.port, "method": request.method, "target": request.raw_path}
            await self._context.record(link, "api.port", **what)
            link.send({"op": "tunnel", "port": target.port})
            await link.reply()
            timeout = aiohttp.ClientTimeout(sock_read=HEAD_SECONDS)
            async with relay.session(_Tunnel(link), timeout) as session:
                url = URL(f"http://guest{request.rel_url.raw_path_qs}", encoded=True)
                headers = _build_guest_headers(request, self._context.release.get().api_keys)
                call = relay.pass_on(request, session, url, _for_caller, headers=headers)
                try:
                    return await relay.cancel_on_disconnect(request, call)
                except (aiohttp.ClientError, TimeoutError) as error:
                    cause = type(error).__name__
                    raise CallError("unavailable", f"the port gave no reply: {cause}") from None
