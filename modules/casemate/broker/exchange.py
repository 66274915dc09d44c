"""One HTTP request, from its judgement to the last byte of its reply."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from casemate.base.text import printable
from casemate.broker import credentials, gate, github, inference, mcp, websocket
from casemate.broker.body_overrides import BodyOverrideScanner, create_scanner
from casemate.broker.downloads import Download, Refetch, find_range_fields, needs_download
from casemate.broker.http1 import Malformed
from casemate.broker.http1_ends import Call1, Client1
from casemate.broker.messages import (
    HOP_BY_HOP,
    Body,
    Call,
    Client,
    Fields,
    Refusal,
    Request,
    Response,
    Unanswered,
    has_body,
    passable,
    size_of,
)
from casemate.broker.outgoing import Outgoing
from casemate.broker.requests import outgoing_fields, read_ask
from casemate.broker.rulebook import Permit, Site
from casemate.broker.sandbox import Flow, Sandbox
from casemate.broker.scrub import scrubbed
from casemate.broker.upstreams import AddressDenied

_REPLAYABLE = frozenset({"GET", "HEAD", "OPTIONS"})
# Alt-Svc would send the client to a port or a protocol that leads nowhere.
_ALWAYS_HIDDEN = HOP_BY_HOP | {b"alt-svc"}
# A session that the credential earned is as good as the credential.
_HIDDEN_WITH_CREDENTIAL = _ALWAYS_HIDDEN | {b"set-cookie", b"set-cookie2"}
# The request line's fixed part and a body's framing, in bytes of HTTP/1.1.
_OVERHEAD = 32
# gRPC's PERMISSION_DENIED and RESOURCE_EXHAUSTED. Anything else is UNAVAILABLE.
_GRPC_STATUS = {403: b"7", 429: b"8"}


class _Stale(Exception):
    """The upstream closed a kept connection just as it was used again."""


class _Deaf(Exception):
    """The upstream takes no more of the request."""


class Exchange:
    _call: Call
    _hidden: frozenset[bytes]
    # What has been read of the request's body, and whether that is all of it.
    _start = b""
    _whole = False
    # The size of the reply's head, until it is sent.
    _unsent = 0
    _gated = True
    _download: Download | None = None
    _scanner: BodyOverrideScanner | None = None
    _allowed = _sent = _replying = False

    def __init__(self, sandbox: Sandbox, client: Client, site: Site, request: Request) -> None:
        self._sandbox = sandbox
        self._client = client
        self._site = site
        self._request = request
        self._facts: dict[str, Any] = {
            "scheme": site.scheme,
            "host": site.host,
            "port": site.port,
            "method": request.method,
            "target": request.target,
        }

    async def run(self, objection: Refusal | None = None) -> None:
        """Answer the request, if only with a refusal. A cut reply raises."""
        try:
            if objection:
                raise objection
            first = True
            while True:
                try:
                    return await self._attempt(first=first)
                except (_Stale, Refetch):
                    # Each has a fixed number of causes, and none recurs in an exchange.
                    first = False
        except Refusal as error:
            refusal = error
        except OSError as error:
            refusal = Refusal(502, f"the exchange with {self._site.host} broke off: {error}")
        ledger, reason = self._sandbox.ledger, str(refusal)
        if not self._allowed:
            await ledger.deny("net.request", **self._facts, reason=reason)
        elif isinstance(refusal, AddressDenied):
            await ledger.deny("net.connect", **self._facts, reason=reason)
        else:
            await ledger.error(**self._facts, reason=reason)
        if self._replying:
            raise ConnectionAbortedError(reason)
        return await refuse(self._client, refusal, self._request)

    async def _attempt(self, *, first: bool) -> None:
        sandbox, site, request, client = self._sandbox, self._site, self._request, self._client
        self._allowed = self._sent = False
        if first and client.buffered:
            self._start, self._whole = await client.body.read(), True
        ask = read_ask(site, request)
        permit = sandbox.judge(ask)
        self._facts["target"] = ask.target
        fields = outgoing_fields(site, request, permit)
        length = len(self._start) if self._whole else request.length
        out = Outgoing(
            sandbox, client, request, ask, ask.target, fields, length, self._start, self._whole
        )
        decision = permit.decision
        with Flow(sandbox, client, ask, permit) as flow:
            try:
                if decision.guarded and await self._check(out, flow, permit):
                    return
                self._rewrite_ranges(out, permit)
                if decision.credential and not permit.field:
                    await credentials.attach(out, permit, decision.credential)
                    if permit.rulebook.tenant.credentials[decision.credential].issuer:
                        # A token that was just minted may need a wider margin.
                        self._rewrite_ranges(out, permit)
                if scanner := create_scanner(out, decision):
                    await scanner.check_piece(out.start, is_last=out.whole)
                self._scanner = scanner
                await self._forward(flow, out, permit, first)
            finally:
                self._start, self._whole = out.start, out.whole
                if out.held:
                    out.release()
                if out.watcher:
                    out.watcher.close(sent=self._sent)

    def _rewrite_ranges(self, out: Outgoing, permit: Permit) -> None:
        request, scrubber = self._request, permit.scrubber
        if scrubber and not _is_body_watched(out):
            has_range = not self._download and b"range" in b" ".join(request.names)
            if has_range and (range_fields := find_range_fields(request)):
                self._download = Download(request, scrubber, range_fields)
            if self._download:
                self._download.rewrite_request(out)

    async def _check(self, out: Outgoing, flow: Flow, permit: Permit) -> bool:
        """Apply the gates and `limits.spend`. Return whether the request is answered."""
        decision = permit.decision
        if decision.mcp:
            await mcp.check(out, flow, self._facts, self._fetch)
            return False
        if self._gated and await gate.check_request(out, decision, self._facts, self._fetch):
            return True
        if await github.check_request(out, flow, self._fetch):
            return True
        await inference.check_request(out, permit, self._facts)
        return False

    async def _fetch(self, client: Client, site: Site, request: Request) -> None:
        exchange = Exchange(self._sandbox, client, site, request)
        exchange._gated = False
        await exchange.run()

    async def _forward(self, flow: Flow, out: Outgoing, permit: Permit, first: bool) -> None:
        sandbox = self._sandbox
        size = len(out.target) + size_of(out.fields) + _OVERHEAD
        sandbox.meter.admit(size, out.length or 0)
        self._allowed = True
        await sandbox.ledger.allow("net.request", self._facts, permit.grounds)
        replayable = out.length == 0 and out.ask.method in _REPLAYABLE
        upstreams, multiplex = sandbox.upstreams, self._request.version == "2"
        kept = upstreams.reuse(permit, multiplex, replayable) if first else None
        self._call, address = kept or await upstreams.dial(permit, multiplex)
        try:
            flow.use(address, permit)
            self._sent = True
            await self._converse(flow, out, size)
        except Unanswered as error:
            self._sent = not error.untouched
            # A priced call has been rewritten, so its client must send it again.
            harmless = (kept and replayable) or (error.untouched and not out.watcher)
            if first and harmless and out.whole and not self._replying:
                raise _Stale from None
            raise
        finally:
            self._call.close()

    async def _converse(self, flow: Flow, out: Outgoing, head_size: int) -> None:
        call, upload = self._call, None
        call.begin(out.ask.method, out.target, out.fields, out.length)
        if self._sandbox.meter.up:
            await self._sandbox.meter.up.wait(head_size)
        if out.whole:
            await self._upload(out)
        else:
            # The reply may begin, or end, while the body is still on its way.
            upload = asyncio.create_task(self._upload_beside(flow, out))
        try:
            while (response := await call.response()).status < 200:
                phrase, fields = self._clean_head(response, flow.permit)
                self._sandbox.meter.receive(len(phrase) + size_of(fields))
                if response.status == HTTPStatus.SWITCHING_PROTOCOLS:
                    return await self._switch(flow, response, phrase, fields)
                await self._client.inform(response.status, phrase, fields)
            return await self._send_response(flow, out, response)
        except Malformed as error:
            raise Refusal(502, f"{self._site.host} sent a bad reply: {error}") from None
        finally:
            if upload:
                upload.cancel()

    async def _switch(self, flow: Flow, response: Response, phrase: bytes, fields: Fields) -> None:
        client, call = self._client, self._call
        agreed = websocket.offered(self._request) and websocket.named(response)
        if not (agreed and isinstance(client, Client1) and isinstance(call, Call1)):
            raise Malformed("it switches to a protocol that was not offered")
        if flow.permit.scrubber and b"sec-websocket-extensions" in response.names:
            raise Refusal(502, "the upstream's WebSocket extension could hide a credential")
        self._replying = client.closing = True
        await client.inform(response.status, phrase, [*fields, *websocket.UPGRADE])
        await websocket.carry(self._sandbox.meter, client, call, flow.permit.scrubber)

    async def _upload(self, out: Outgoing) -> None:
        try:
            if out.start or out.whole:
                await self._send_up(out.start, [] if out.whole else None)
            if not out.whole:
                await _pump(self._client.body, self._scan_and_send_up)
        except _Deaf:
            # The upstream may have said why it stopped listening, so its reply decides.
            return
        except OSError:
            raise Refusal(400, "the sandbox cut its request short") from None

    async def _upload_beside(self, flow: Flow, out: Outgoing) -> None:
        try:
            await self._upload(out)
        except Refusal as refusal:
            flow.cut(refusal)
        except Exception:
            flow.cut(Refusal(500, "the broker failed while sending the request"))
            raise

    async def _scan_and_send_up(self, data: bytes, trailers: Fields | None) -> None:
        if self._scanner:
            await self._scanner.check_piece(data, is_last=trailers is not None)
        await self._send_up(data, trailers)

    async def _send_up(self, data: bytes, trailers: Fields | None) -> None:
        if data:
            meter = self._sandbox.meter
            meter.send(len(data))
            if meter.up:
                await meter.up.wait(len(data))
        try:
            # Trailers are dropped: they would be fields that policy never saw.
            await self._call.send(data, None if trailers is None else [])
        except OSError:
            raise _Deaf from None

    async def _send_response(self, flow: Flow, out: Outgoing, response: Response) -> None:
        body, permit = self._call.body, flow.permit
        with_body = has_body(self._request.method, response.status)
        if permit.scrubber and not self._download and needs_download(response):
            self._download = Download(self._request, permit.scrubber, [])
        if self._download and not _is_body_watched(out):
            body = await self._download.filter_response(out, response, body)
        elif permit.scrubber and with_body:
            body = scrubbed(response, body, permit.scrubber, self._sandbox.turns)
        if out.watcher:
            body = out.watcher.watch(response, body)
        self._hidden = _hidden(permit)
        phrase, fields = self._clean_head(response, permit)
        self._unsent = len(phrase) + size_of(fields)
        self._sandbox.meter.expect(self._unsent + ((with_body and response.length) or 0))
        self._client.begin(response.status, phrase, fields, response.length)
        await _pump(body, self._send_down)

    def _clean_head(self, response: Response, permit: Permit) -> tuple[bytes, Fields]:
        phrase, fields = response.phrase, response.end_to_end(_hidden(permit))
        if scrubber := permit.scrubber:
            return scrubber.clean_head(phrase, fields)
        return phrase, fields

    async def _send_down(self, data: bytes, trailers: Fields | None) -> None:
        meter, size = self._sandbox.meter, len(data) + self._unsent
        if trailers:
            trailers = passable(trailers, self._hidden)
            size += size_of(trailers)
        meter.receive(size)
        self._replying, self._unsent = True, 0
        if meter.down:
            await meter.down.wait(size)
        try:
            await self._client.send(data, trailers)
        except OSError:
            raise Refusal(400, "the sandbox closed the connection") from None


async def refuse(client: Client, refusal: Refusal, request: Request | None) -> None:
    """The broker's own reply. Many tools show only the status line, so that names it too."""
    status, fields, text = refusal.page()
    if request and request.get(b"content-type").startswith(b"application/grpc"):
        status, text = 200, b""
        fields = [
            (b"content-type", request.get(b"content-type")),
            (b"grpc-status", _GRPC_STATUS.get(refusal.status, b"14")),
            (b"grpc-message", quote(f"casemate: {refusal}", safe=" :/`{},;").encode()),
        ]
    # After CONNECT, a client may go on as if it had a tunnel.
    if request and (request.method == "CONNECT" or refusal.status == 400):
        request.keep_alive = False
    phrase = printable(refusal.phrase or f"{HTTPStatus(status).phrase} (casemate)").encode()
    client.begin(status, phrase, [*fields, (b"Server", b"casemate")], len(text))
    await client.send(b"" if request and request.method == "HEAD" else text, [])


def _is_body_watched(out: Outgoing) -> bool:
    return out.watcher is not None and out.watcher.needs_complete_body


def _hidden(permit: Permit) -> frozenset[bytes]:
    return _HIDDEN_WITH_CREDENTIAL if permit.decision.credential else _ALWAYS_HIDDEN


async def _pump(body: Body, send: Callable[[bytes, Fields | None], Awaitable[None]]) -> None:
    """A head waits for no body, and goes in one write with what is at hand."""
    if not body.ready:
        await send(b"", None)
    while True:
        piece = await body.read()
        await send(piece, body.trailers)
        if body.trailers is not None:
            return
