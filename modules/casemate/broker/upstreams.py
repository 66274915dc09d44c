"""One sandbox's connections to upstreams: resolved, checked, dialled, and kept for reuse."""

import asyncio
import contextlib
import socket
import ssl
import time
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any

from casemate.broker import caps, http2, proxy
from casemate.broker.http1_ends import Call1
from casemate.broker.http2_ends import Call2
from casemate.broker.messages import Call, Refusal
from casemate.broker.network import Network
from casemate.broker.pace import Turns
from casemate.broker.rulebook import Route
from casemate.broker.stream import Stream, prepare
from casemate.policy.addresses import Address, address_refusal

_KEEP_TIME = 30.0
# Servers close idle connections from about 2 seconds on. A request that cannot be sent twice
# must not cross that close on the wire.
_FRESH_TIME = 1.5

# The address is unknown when a proxy looks the name up.
Link = tuple[Call, Address | None]


class AddressDenied(Refusal):
    def __init__(self, host: str, reason: str) -> None:
        super().__init__(403, f"{host} is allowed, but {reason}")


@dataclass(slots=True)
class _Pool:
    """A connection serves only requests for which its address and certificate were checked."""

    # HTTP/1.1, each with the time that it fell idle. The newest is last.
    idle: list[tuple[Call1, Address | None, float]] = field(default_factory=list)
    shared: list[tuple[http2.Connection, Address | None]] = field(default_factory=list)
    lacks_http2: bool = False


class Upstreams:
    def __init__(
        self,
        network: Network,
        api_port: int,
        turns: Turns,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._turns = turns
        self._network = network
        self._api_port = api_port
        self._spawn = spawn
        self._pools: dict[str, _Pool] = {}
        self._idle = 0
        self._dialling = weakref.WeakValueDictionary[str, asyncio.Lock]()
        # Its own threads, so that a sandbox with slow names delays no other.
        self._lookups = ThreadPoolExecutor(caps.LOOKUPS, "lookup")

    def refusal(self, address: Address, route: Route) -> str | None:
        networks, port = route.networks, route.site.port
        if reason := address_refusal(address, networks):
            return reason
        public_addresses = route.rulebook.public_addresses
        if address in public_addresses and port in public_addresses.api_ports:
            return f"{address} port {port} is this tenant's own API, which no rule can allow"
        if address in public_addresses or self._network.is_own(address):
            if port in (self._api_port, route.rulebook.tls_port):
                return f"{address} port {port} is this host's own API, which no rule can allow"
            if not any(address in network for network in networks):
                return f"the address {address} is this host's, and `networks` does not name it"
        return None

    async def _addresses(self, route: Route) -> Sequence[Address]:
        host = route.site.host
        fixed = route.rulebook.tenant.upstream.addresses.get(host)
        answers = fixed or await self._network.resolve(host, self._lookups)
        await route.rulebook.public_addresses.refresh(self._network)
        refusals = {address: self.refusal(address, route) for address in answers}
        if allowed := [address for address, reason in refusals.items() if reason is None]:
            return allowed
        raise AddressDenied(host, next(iter(refusals.values()), None) or "has no address")

    async def open_connection(self, route: Route) -> tuple[socket.socket | Stream, Address | None]:
        """A connection on which nothing has been said. Through a TLS proxy it is a `Stream`."""
        async with explained(route):
            return await self._connect(route)

    async def _connect(self, route: Route) -> tuple[socket.socket | Stream, Address | None]:
        (_, host, port), detour = route.site, route.rulebook.detour(route.site.host)
        by_name = (
            detour and detour.resolves and host not in route.rulebook.tenant.upstream.addresses
        )
        allowed = () if by_name else await self._addresses(route)
        if detour:
            hop = detour.route
            sock = await self._network.connect(await self._addresses(hop), hop.site.port)
        else:
            sock = await self._network.connect(allowed, port)
        close: Callable[[], None] = sock.close
        try:
            prepare(sock)
            if not detour:
                return sock, allowed[0] if len(allowed) == 1 else ip_address(sock.getpeername()[0])
            # A proxy is likelier to reach IPv4.
            address = min(allowed, key=lambda each: each.version, default=None)
            request = address or host, port, detour.fields
            if detour.tls:
                outer = await proxy.TlsProxyStream.open(sock, self._turns)
                close, context = outer.abort, route.rulebook.upstream_tls(None)
                return await outer.open_tunnel(context, hop.site.host, *request), address
            await proxy.tunnel(sock, *request)
        except BaseException:
            close()
            raise
        return sock, address

    async def open_stream(self, route: Route) -> tuple[Stream, Address | None]:
        """Call it within `explained(route)`."""
        connection, address = await self._connect(route)
        if isinstance(connection, Stream):
            return connection, address
        try:
            return await Stream.open(connection, self._turns), address
        except BaseException:
            connection.close()
            raise

    async def dial(self, route: Route, multiplex: bool) -> Link:
        """With `multiplex`, the upstream is offered HTTP/2."""
        async with explained(route):
            if multiplex:
                # Streams that come together wait for one connection, and share it.
                async with self._dialling.setdefault(route.key, asyncio.Lock()):
                    if not self._pool(route).lacks_http2:
                        return self._share(route) or await self._open(route, multiplex)
            return await self._open(route, multiplex=False)

    async def _open(self, route: Route, multiplex: bool) -> Link:
        stream, address = await self.open_stream(route)
        if route.site.scheme == "https":
            try:
                await stream.start_tls(route.rulebook.upstream_tls(multiplex), route.site.host)
            except BaseException:
                stream.abort()
                raise
        pool = self._pool(route)
        # In clear text nothing is negotiated, so the upstream gets what the guest spoke.
        if multiplex and (not stream.tls or stream.tls.selected_alpn_protocol() == "h2"):
            connection = http2.Connection(stream, self._turns)
            pool.shared.append((connection, address))
            self._spawn(_read(connection))
            return Call2(connection, route.site.scheme), address
        pool.lacks_http2 |= multiplex

        def keep(call: Call1) -> None:
            if self._idle < caps.IDLE_UPSTREAMS:
                self._idle += 1
                self._pool(route).idle.append((call, address, time.monotonic()))
            else:
                call.stream.close()

        return Call1(stream, keep), address

    def _pool(self, route: Route) -> _Pool:
        return self._pools.get(route.key) or self._pools.setdefault(route.key, _Pool())

    def _share(self, route: Route) -> Link | None:
        for connection, address in self._pool(route).shared:
            if connection.has_room:
                return Call2(connection, route.site.scheme), address
        return None

    def reuse(self, route: Route, multiplex: bool, replayable: bool) -> Link | None:
        pool = self._pool(route)
        if multiplex and not pool.lacks_http2:
            return self._share(route)
        while pool.idle:
            call, address, since = pool.idle.pop()
            self._idle -= 1
            fresh = replayable or time.monotonic() - since < _FRESH_TIME
            if fresh and call.stream.quiet:
                return call, address
            call.stream.close()
        return None

    def prune(self, older_than: float = _KEEP_TIME) -> None:
        oldest, sharing = time.monotonic() - older_than, 0
        for key, pool in list(self._pools.items()):
            for entry in [e for e in pool.idle if e[2] <= oldest or not e[0].stream.quiet]:
                pool.idle.remove(entry)
                self._idle -= 1
                entry[0].stream.close()
            for connection, address in list(pool.shared):
                sharing += not connection.busy
                done = connection.spent or connection.idle_since <= oldest
                if not connection.busy and (done or sharing > caps.IDLE_UPSTREAMS):
                    pool.shared.remove((connection, address))
                    connection.say_goodbye()
                    connection.stream.close()
            if not (pool.idle or pool.shared or (pool.lacks_http2 and older_than)):
                del self._pools[key]

    def close(self) -> None:
        self.prune(0)
        self._lookups.shutdown(wait=False, cancel_futures=True)
        # Its sandbox can then be freed at once.
        self._spawn = lambda work: work.close()


async def _read(connection: http2.Connection) -> None:
    try:
        with contextlib.suppress(Refusal):
            await connection.run()
    finally:
        connection.stream.abort()


@contextlib.asynccontextmanager
async def explained(route: Route) -> AsyncIterator[None]:
    _, host, port = route.site
    try:
        async with asyncio.timeout(caps.DIAL_TIME):
            yield
    except TimeoutError:
        raise Refusal(504, f"{host} port {port} did not answer in time") from None
    except ssl.SSLCertVerificationError as error:
        raise Refusal(
            502,
            f"the certificate of {host} is not trusted ({error.verify_message}); "
            "a private CA belongs in `upstream.ca`",
        ) from None
    except OSError as error:
        raise Refusal(502, f"cannot reach {host} port {port}: {error}") from None
