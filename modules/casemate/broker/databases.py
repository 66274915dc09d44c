"""A guest's connection under `protocol: postgres`. It reaches only its own copy."""

import asyncio
import contextlib
from collections.abc import Callable

from casemate.broker import caps, forks, postgres
from casemate.broker.messages import Refusal
from casemate.broker.pace import Bucket, together
from casemate.broker.rulebook import Ask, Site
from casemate.broker.sandbox import Flow, Sandbox
from casemate.broker.stream import Stream
from casemate.broker.upstreams import AddressDenied
from casemate.policy.problems import show

# The first byte of a TLS handshake. A startup message of a valid length begins with 0.
_TLS_HANDSHAKE = b"\x16"


class UnknownDatabase(Refusal):
    def __init__(self, database: str, template: str | None) -> None:
        reason = f"the database {show(database)} does not exist; a sandbox has only {template}"
        super().__init__(403, reason)


class Session:
    _allowed = _begun = False

    def __init__(self, sandbox: Sandbox, guest: Stream, site: Site) -> None:
        self._sandbox = sandbox
        self._guest = postgres.Wire(guest)
        self._site = site

    def abandoned(self, since: float, pacing: bool) -> bool:
        # A copy that is under way is finished, for the client's next try.
        return self._begun and self._guest.stream.lost

    async def run(self) -> None:
        ledger, facts = self._sandbox.ledger, self._site._asdict()
        try:
            async with asyncio.timeout(caps.HEAD_TIME):
                code, body = await self._opening()
            await self._serve(code, body)
        except (Refusal, OSError) as error:
            reason = str(error) or "there was no answer in time"
            if self._allowed and not isinstance(error, AddressDenied):
                await ledger.error(**facts, reason=reason)
            else:
                await ledger.deny("net.connect", **facts, reason=reason)
            if self._begun:
                raise ConnectionAbortedError(reason) from None
            is_unknown = isinstance(error, UnknownDatabase)
            sqlstate = postgres.INVALID_CATALOG_NAME if is_unknown else postgres.CONNECTION_REJECTED
            await self._guest.stream.write(postgres.fatal(reason, sqlstate))

    async def _opening(self) -> tuple[int, bytes]:
        guest, offers = self._guest, {postgres.TLS, postgres.GSS}
        # With sslnegotiation=direct, no SSLRequest precedes the handshake.
        if (await guest.stream.peek(1)).startswith(_TLS_HANDSHAKE):
            await self._start_tls()
            offers.clear()
        while True:
            packet = await guest.sized(postgres.MAX_STARTUP)
            if (code := int.from_bytes(packet[:4])) not in offers:
                return code, packet[4:]
            offers.remove(code)
            await guest.stream.write(b"S" if code == postgres.TLS else b"N")
            if code == postgres.TLS:
                await self._start_tls()

    async def _start_tls(self) -> None:
        sandbox, protocols = self._sandbox, (postgres.ALPN_PROTOCOL,)
        certificates = sandbox.shared.certificates
        context = await certificates.context(self._site.host, sandbox.certificates, protocols)
        await self._guest.stream.start_tls(context)

    async def _serve(self, code: int, body: bytes) -> None:
        sandbox, ask = self._sandbox, Ask(self._site, relayed=True)
        permit = sandbox.judge(ask)
        rule = permit.decision.rule
        assert rule
        name = forks.name_of(sandbox.ledger.common["sandbox"], rule)
        if code == postgres.CANCEL:
            if (name, body) not in sandbox.cancel_keys:
                raise Refusal(403, "a sandbox can cancel only its own queries")
            settings = {}
        elif code >> 16 == postgres.VERSION_3 >> 16:
            settings = postgres.parameters(body)
            if b"replication" in settings:
                raise Refusal(403, "replication would reach past the sandbox's own copy")
            # Under a second name, a tool would take the copy for a scratch database and erase it.
            database = settings.get(b"database", b"").decode(errors="replace")
            if database not in ("", rule.template, name):
                raise UnknownDatabase(database, rule.template)
            settings |= dict.fromkeys((b"user", b"database"), name.encode())
        else:
            raise Refusal(400, "this is not version 3 of PostgreSQL's protocol")
        with Flow(sandbox, self, ask, permit) as flow:
            sandbox.meter.admit(len(body), 0)
            self._allowed = True
            facts = self._site._asdict() | {"database": name}
            await sandbox.ledger.allow("net.connect", facts, permit.grounds)
            password = await forks.prepare(sandbox, permit, rule, name) if settings else ""
            async with postgres.dial(sandbox.upstreams, permit) as server:
                flow.use(server.address, permit)
                if code == postgres.CANCEL:
                    await server.stream.write(postgres.message(b"", code.to_bytes(4) + body))
                    with contextlib.suppress(OSError):
                        await server.stream.read(ragged=True)
                    return
                try:
                    async with asyncio.timeout(caps.DIAL_TIME):
                        greeting = await server.log_in(settings, password, code)
                except Refusal:
                    # The guest may have changed it.
                    sandbox.passwords.pop(name, None)
                    raise
                await self._carry(server, name, greeting)

    async def _carry(
        self, server: postgres.Server, name: str, greeting: list[tuple[bytes, bytes]]
    ) -> None:
        sandbox, guest, meter = self._sandbox, self._guest, self._sandbox.meter
        keys = {(name, body) for kind, body in greeting if kind == b"K"}
        server.unread = b"".join(postgres.message(*each) for each in greeting) + server.unread
        self._begun = True
        sandbox.cancel_keys |= keys
        try:
            await together(
                _pour(server, guest.stream, meter.receive, lambda: meter.down),
                _pour(guest, server.stream, meter.send, lambda: meter.up),
                until_first=True,
            )
        finally:
            sandbox.cancel_keys -= keys


async def _pour(
    source: postgres.Wire,
    sink: Stream,
    count: Callable[[int], None],
    bandwidth: Callable[[], Bucket | None],
) -> None:
    data = source.unread
    # The protocol has its own goodbye, after which either side may reset.
    with contextlib.suppress(ConnectionResetError):
        while data := data or await source.stream.read(ragged=True):
            count(len(data))
            if bucket := bandwidth():
                await bucket.wait(len(data))
            await sink.write(data)
            data = b""
    sink.write_eof()
