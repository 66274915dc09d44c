"""Lets any of a tenant's hosts answer for any sandbox. The host that has it checks the caller."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from casemate.api import errors, relay, routing
from casemate.base.layout import HostLayout
from casemate.crypto import fleet
from casemate.runtime import ipc
from casemate.runtime.ipc import CallError
from casemate.runtime.sandbox import SANDBOX_ID
from casemate.runtime.tls import Renewed

# The second is for a sandbox that has just moved.
MAX_HOPS = 2
CONNECT_SECONDS = 3
ASK_SECONDS = 10
MAX_TRIES = 3
# On a list, how many hosts are missing from it.
MISSING = "Casemate-Hosts-Missing"
_SHORT = ("/sandboxes/", "/v2/sandboxes/", "/templates/")
_HOPS = web.RequestKey("hops", int)


class Answer(NamedTuple):
    endpoint: str
    status: int
    body: bytes


def hops(request: web.Request) -> int:
    """How many hosts have passed it on. A caller cannot set this."""
    return int(request.get(_HOPS, 0))


@web.middleware
async def from_peer(request: web.Request, handler: Handler) -> web.StreamResponse:
    """For the listener whose handshake admits only the tenant's other apis."""
    route = re.fullmatch("([1-9]) (https?)", request.headers.get(relay.ROUTE, ""))
    if not route:
        raise CallError("permission_denied", "this port is for the tenant's other hosts")
    request[_HOPS] = int(route[1])
    return await handler(request.clone(scheme=route[2]))


def _session(stall_seconds: int) -> aiohttp.ClientSession:
    def connection(address: aiohttp.AddrInfoType) -> socket.socket:
        """A host that is cut off closes nothing, so the kernel must notice."""
        sock = socket.socket(*address[:3])
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * stall_seconds)
        return sock

    connector = aiohttp.TCPConnector(limit=0, socket_factory=connection)
    return relay.session(connector, aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS))


class Peers:
    """On a host that has none, everything is here."""

    def __init__(self, layout: HostLayout, supervisor: ipc.Client, *, several: bool) -> None:
        self._supervisor, self._several = supervisor, several
        self._tls = Renewed(layout.fleet_credential("api"), server=False, mutual=True)
        # A stream's reader may be slow, which looks the same as a host that has gone.
        self._calls, self._streams = _session(5), _session(120)
        # Called for a sandbox here that a drain has paused.
        self.carry_on: Callable[[str], Awaitable[None]] | None = None

    async def close(self) -> None:
        await asyncio.gather(self._calls.close(), self._streams.close())

    async def locate(self, request: web.Request, **query: str | None) -> list[str | None]:
        """The hosts to try. None is this one."""
        if not self._several:
            return [None]
        found = await self._locate(query)
        if found.get("evicted") and self.carry_on:
            await self.carry_on(str(query["id"]))
        # Another host has already chosen this one.
        settled = hops(request) >= (1 if found.get("placed") else MAX_HOPS)
        return [None] if settled else list(found["endpoints"][:MAX_TRIES])

    async def home(self, item_id: str) -> str | None:
        if not self._several:
            return None
        endpoint: str | None = (await self._locate({"id": item_id}))["endpoints"][0]
        return endpoint

    async def _locate(self, query: dict[str, str | None]) -> dict[str, Any]:
        return (await self._supervisor.call("locate", query, timeout=90)).body

    @web.middleware
    async def route(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        target = routing.target(request)
        sandbox_id = target.sandbox_id if target else request.match_info.get("id", "")
        if re.fullmatch(SANDBOX_ID, sandbox_id):
            try:
                (endpoint,) = await self.locate(request, id=sandbox_id)
                if endpoint:
                    return await self.forward(request, endpoint)
            except CallError as error:
                return errors.response(request, error, passing=True)
        return await handler(request)

    def _options(self, request: web.Request) -> dict[str, Any]:
        headers = relay.passable(request.headers)
        headers[relay.ROUTE] = f"{hops(request) + 1} {request.scheme}"
        return {"headers": headers, "ssl": self._tls.get(), "server_hostname": fleet.API}

    async def forward(self, request: web.Request, endpoint: str) -> web.StreamResponse:
        """Streams both ways, and hangs up when the caller does."""
        target = routing.target(request)
        url = URL(f"https://{endpoint}{request.rel_url.raw_path_qs}", encoded=True)
        session = self._calls if request.path.startswith(_SHORT) and not target else self._streams
        with _reaching(endpoint):
            work = relay.pass_on(request, session, url, **self._options(request))
            return await relay.cancel_on_disconnect(request, work)

    async def call(
        self,
        request: web.Request,
        endpoint: str,
        method: str,
        path: str,
        body: bytes | None = None,
    ) -> Answer:
        """In the caller's name."""
        options = self._options(request)
        for name in ("Content-Length", "Content-Encoding"):
            options["headers"].popall(name, None)
        url = URL(f"https://{endpoint}{path}", encoded=True)

        async def ask() -> Answer:
            async with self._calls.request(method, url, data=body, **options) as reply:
                return Answer(endpoint, reply.status, await reply.read())

        with _reaching(endpoint):
            return await relay.cancel_on_disconnect(request, ask())

    async def ask_all(
        self, request: web.Request, path: str, method: str = "GET"
    ) -> tuple[list[Answer], int]:
        """The good answers of the other hosts, and how many gave none."""
        if not self._several:
            return [], 0
        peers = (await self._supervisor.call("peers")).body

        async def ask(endpoint: str) -> Answer | None:
            with contextlib.suppress(CallError, TimeoutError):
                async with asyncio.timeout(ASK_SECONDS):
                    return await self.call(request, endpoint, method, path)
            return None

        answers = await asyncio.gather(*map(ask, peers["endpoints"]))
        good = [answer for answer in answers if answer and answer.status == 200]
        return good, peers["silent"] + len(answers) - len(good)

    async def first_of(
        self,
        request: web.Request,
        endpoints: Sequence[str | None],
        here: Callable[[], Awaitable[web.Response]],
    ) -> web.Response:
        """The answer of the first host that is up and has room."""
        refusals = []
        for endpoint in endpoints:
            try:
                if endpoint is None:
                    return await here()
                sent = request.method, request.rel_url.raw_path_qs, await request.read()
                answer = await self.call(request, endpoint, *sent)
                response = web.json_response(body=answer.body, status=answer.status)
            except CallError as error:
                response = errors.response(request, error)
            if response.status not in (429, 503) or request.transport is None:
                return response
            refusals.append(response)
        return min(refusals, key=lambda response: response.status)


@contextlib.contextmanager
def _reaching(endpoint: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        cause = f"the tenant's host at {endpoint} cannot be reached: {type(error).__name__}"
        raise CallError("unavailable", cause) from None
