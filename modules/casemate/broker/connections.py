"""Takes each TCP connection of a sandbox, and finds out where it is bound and what it speaks."""

import asyncio
import contextlib
import socket

from casemate.broker import caps, databases, dns, http2
from casemate.broker.certificates import GuestTls
from casemate.broker.exchange import Exchange, refuse
from casemate.broker.http1_ends import Client1
from casemate.broker.http2_ends import Client2
from casemate.broker.messages import Refusal
from casemate.broker.network import ready
from casemate.broker.pace import Bucket
from casemate.broker.relay import relay
from casemate.broker.requests import names_host
from casemate.broker.rulebook import Ask, Site
from casemate.broker.sandbox import Sandbox
from casemate.broker.stream import Stream, prepare, reset_on_close
from casemate.linux import nflog
from casemate.policy.fields import METHODS
from casemate.policy.problems import show

_TLS_HANDSHAKE = b"\x16\x03"
_SNIFFED = 3
_HTTP2_PREFACE = b"PRI"
_HTTP_STARTS = tuple(method[:_SNIFFED].encode() for method in (*METHODS, "CONNECT", "PRI"))
# A client on these ports speaks first, though a slow guest may take long to do so.
_WEB_PORTS = (80, 443, 8080, 8443)
_ACCEPT_RETRY = 0.1
_UNNAMED = "is not an address that DNS gave, and rules allow names only"


async def accept(sandbox: Sandbox, listener: socket.socket) -> None:
    accepts = Bucket(caps.ACCEPTS)
    # A tap has no congestion. Where BBR is the default, its pacing would cost a timer a packet.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    while True:
        await sandbox.turns.take()
        try:
            sock, _ = listener.accept()
        except BlockingIOError:
            await ready(listener)
            continue
        except OSError:
            # Such as running out of descriptors, which passes as connections end.
            await asyncio.sleep(_ACCEPT_RETRY)
            continue
        reset_on_close(sock)
        try:
            address, port = sandbox.shared.network.destination(sock)
        except OSError:
            sock.close()
            continue
        connection = _Connection(sandbox, address, port)
        reason = connection.objection()
        if reason and not (connection.is_named and sandbox.evict_half_closed()):
            sock.close()
            await connection.deny(reason)
        else:
            connection.start(sock)
        await accepts.wait()


async def note_refused(sandbox: Sandbox, log: socket.socket) -> None:
    """Record the connections to bare addresses, which the sandbox's firewall has refused."""
    while True:
        await ready(log)
        # After an overrun some are missing, though the firewall has counted them.
        with contextlib.suppress(OSError):
            for packet in nflog.packets(log.recv(1 << 16)):
                address, tcp = socket.inet_ntoa(packet[16:20]), packet[(packet[0] & 15) * 4 :]
                connection = _Connection(sandbox, address, int.from_bytes(tcp[2:4]))
                sandbox.spawn(connection.deny(f"{address} {_UNNAMED}"))


class _Connection:
    _guest: Stream

    def __init__(self, sandbox: Sandbox, address: str, port: int) -> None:
        self._sandbox = sandbox
        name = sandbox.names.name_of(address)
        self.is_named = name is not None
        self._host = name or address
        self._port = port
        self._facts = {"host" if name else "address": self._host, "port": port}
        # Whether the log has anything to say about this connection.
        self._judged = False

    def objection(self) -> str | None:
        """Why it is reset at once, with nothing read."""
        sandbox = self._sandbox
        if sandbox.connections >= caps.CONNECTIONS:
            return f"the sandbox has {caps.CONNECTIONS} connections open already"
        if self._port == dns.PORT:
            return None
        if not self.is_named:
            return f"{self._host} {_UNNAMED}"
        most = sandbox.meter.most_connections
        if most is not None and sandbox.meter.connections >= most:
            return f"this would pass limits.connections: the sandbox has {most} open"
        return None

    def start(self, sock: socket.socket) -> None:
        def count(change: int) -> None:
            self._sandbox.connections += change
            self._sandbox.meter.connections += change * (self._port != dns.PORT)

        def release(_: object) -> None:
            count(-1)
            sock.close()

        count(1)
        self._sandbox.spawn(self._run(sock)).add_done_callback(release)

    async def deny(self, reason: str) -> None:
        self._judged = True
        await self._sandbox.ledger.deny("net.connect", **self._facts, reason=reason)

    async def _run(self, sock: socket.socket) -> None:
        sandbox, host, port = self._sandbox, self._host, self._port
        handling = sandbox.shared.rulebook().handling(sandbox.profile, host, port)
        with contextlib.suppress(OSError):
            if handling in ("tcp", "passthrough"):
                site = Site("tcp" if handling == "tcp" else "https", host, port)
                return await relay(sandbox, sock, site)
            prepare(sock)
            self._guest = await Stream.open(sock, sandbox.turns)
            try:
                await self._route(handling)
                await self._guest.finish(caps.LINGER_TIME)
            finally:
                self._guest.abort()

    async def _route(self, protocol: str | None) -> None:
        sandbox = self._sandbox
        if self._port == dns.PORT:
            return await sandbox.names.serve_tcp(self._guest)
        if protocol == "postgres":
            site = Site(protocol, self._host, self._port)
            return await databases.Session(sandbox, self._guest, site).run()
        scheme = None
        try:
            patient = bool(protocol) or self._port in _WEB_PORTS
            if not patient and sandbox.shared.rulebook().relays(sandbox.profile, self._host):
                raise ConnectionAbortedError("the wrong port of a service that is not HTTP")
            scheme, spoke = await self._sniff(patient=patient)
            if scheme:
                await self._serve_http(Site(scheme, self._host, self._port))
            elif spoke or not protocol:
                raise ConnectionAbortedError("not HTTP")
        except OSError:
            await self._deny_unless_allowed(scheme or "tcp")
            raise
        except asyncio.CancelledError:
            if not (protocol or self._judged):
                sandbox.ledger.count(self._host)
            raise
        if not protocol:
            await self._deny_unless_allowed(scheme or "tcp")
        return None

    async def _deny_unless_allowed(self, scheme: str) -> None:
        """Record an attempt that never came to a request."""
        sandbox = self._sandbox
        protocol = sandbox.shared.rulebook().handling(sandbox.profile, self._host, self._port)
        if not self._judged and protocol != scheme:
            try:
                sandbox.judge(Ask(Site(scheme, self._host, self._port), relayed=scheme == "tcp"))
            except Refusal as refusal:
                self._facts["scheme"] = scheme
                await self.deny(str(refusal))

    async def _sniff(self, *, patient: bool) -> tuple[str | None, bool]:
        """The scheme that the client's first bytes belong to, and whether there were any."""
        start = b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(caps.HEAD_TIME if patient else caps.SNIFF_TIME):
                start = await self._guest.peek(_SNIFFED)
        if start.startswith(_TLS_HANDSHAKE):
            return "https", True
        return "http" if start.startswith(_HTTP_STARTS) else None, bool(start)

    async def _shake_hands(self) -> Refusal | None:
        """Return the objection to every request of this connection, if there is one."""
        sandbox, guest = self._sandbox, self._guest
        context = await sandbox.shared.certificates.context(self._host, sandbox.certificates)
        try:
            async with asyncio.timeout(caps.HEAD_TIME):
                await guest.start_tls(context)
        except OSError as error:
            if objection := self._check_server_name():
                await self.deny(str(objection))
            elif sandbox.shared.rulebook().handling(sandbox.profile, self._host, self._port):
                await self.deny(f"the client broke off the TLS handshake: {error}")
            raise
        return self._check_server_name()

    def _check_server_name(self) -> Refusal | None:
        tls = self._guest.tls
        name = tls.asked_for if isinstance(tls, GuestTls) else None
        if name is None or names_host(name, self._host):
            return None
        return Refusal(403, f"TLS names {show(name)}, but the connection is to {self._host}")

    async def _serve_http(self, site: Site) -> None:
        guest, objection = self._guest, None
        if site.scheme == "https":
            objection = await self._shake_hands()
        if guest.tls:
            multiplexed = guest.tls.selected_alpn_protocol() == "h2"
        else:
            multiplexed = (await guest.peek(_SNIFFED)).startswith(_HTTP2_PREFACE)
        try:
            await (self._serve_http2 if multiplexed else self._serve_http1)(site, objection)
        finally:
            self._sandbox.waiting.pop(guest, None)

    async def _deny_malformed(self, site: Site, refusal: Refusal) -> None:
        self._judged = True
        await self._sandbox.ledger.deny("net.request", **site._asdict(), reason=str(refusal))

    async def _serve_http1(self, site: Site, objection: Refusal | None) -> None:
        sandbox = self._sandbox
        client = sandbox.waiting[self._guest] = Client1(self._guest)
        while not client.closing:
            try:
                request = await client.reader.request()
            except ConnectionResetError:
                # Many clients leave without close_notify, and may still be reading the last reply.
                return None
            except Refusal as refusal:
                await self._deny_malformed(site, refusal)
                client.request.keep_alive = False
                return await refuse(client, refusal, None)
            if request is None:
                return None
            client.request, self._judged = request, True
            await Exchange(sandbox, client, site, request).run(objection)
        return None

    async def _serve_http2(self, site: Site, objection: Refusal | None) -> None:
        sandbox = self._sandbox

        async def answer(client: Client2) -> None:
            try:
                if client.error:
                    return
                try:
                    request = client.request(site.scheme)
                except Refusal as refusal:
                    await self._deny_malformed(site, refusal)
                    await refuse(client, refusal, None)
                else:
                    await Exchange(sandbox, client, site, request).run(objection)
                await client.linger()
            except OSError:
                pass
            finally:
                sandbox.streams -= 1
                client.close()

        def accept(number: int) -> Client2 | None:
            if sandbox.streams >= caps.ALL_STREAMS:
                sandbox.ledger.count(site.host)
                return None
            sandbox.streams += 1
            self._judged, client = True, Client2(connection, number)
            sandbox.spawn(answer(client))
            return client

        connection = http2.Connection(self._guest, sandbox.turns, accept)
        sandbox.waiting[self._guest] = connection
        try:
            await connection.run()
        except Refusal as refusal:
            await self._deny_malformed(site, refusal)
        else:
            connection.say_goodbye()
