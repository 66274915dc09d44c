"""Passes one HTTP or WebSocket exchange on to a server, and its reply back."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import StreamWriter
from multidict import CIMultiDict
from yarl import URL

from casemate.runtime.ipc import CallError

# For a request line or one header. A percent-encoded path of PATH_MAX bytes needs 12 KiB.
MAX_HEADER_BYTES = 32 << 10
# How long one side of a stream may block the other.
IDLE_SECONDS = 600
# Between hosts: how many have passed the request on, and the scheme that its caller used.
ROUTE = "casemate-route"
_HOP_BY_HOP = "connection expect keep-alive proxy-connection te trailer transfer-encoding upgrade"
_NOT_PASSED = frozenset(f"{_HOP_BY_HOP} {ROUTE}".split())
_UPGRADE_HEADERS = {"Connection": "Upgrade", "Upgrade": "websocket"}
_BUFFER_BYTES = 1 << 16
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_FIELD_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

Headers = CIMultiDict[str]


def passable(headers: Mapping[str, str]) -> Headers:
    return CIMultiDict(
        (name, value) for name, value in headers.items() if name.lower() not in _NOT_PASSED
    )


def session(
    connector: aiohttp.BaseConnector, timeout: aiohttp.ClientTimeout
) -> aiohttp.ClientSession:
    """One that adds, keeps and changes nothing."""
    return aiohttp.ClientSession(
        connector=connector,
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        timeout=timeout,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )


async def cancel_on_disconnect[Result](
    request: web.Request, call: Coroutine[Any, Any, Result]
) -> Result:
    """Await `call`, and cancel it if the client disconnects while the server is silent."""
    task = asyncio.create_task(call)
    try:
        while not (await asyncio.wait([task], timeout=1))[0]:
            if request.transport is None:
                raise CallError("unavailable", "the client disconnected")
        return task.result()
    finally:
        task.cancel()


class _RelayedResponse(web.StreamResponse):
    def __init__(self, reply: aiohttp.ClientResponse, headers: Headers) -> None:
        super().__init__(status=reply.status, reason=reply.reason, headers=headers)
        self.absent_headers = [name for name in ("Content-Type", "Server") if name not in headers]

    async def _write_headers(self) -> None:
        """aiohttp's serializer drops bytes that are not UTF-8, as in a Latin-1 file name."""
        assert self._req
        version = self._req.version
        lines = [f"HTTP/{version.major}.{version.minor} {self.status} {self.reason}"]
        lines += (f"{name}: {value}" for name, value in self.headers.items())
        if self._req.transport is None or self._req.transport.is_closing():
            raise ConnectionResetError("the client disconnected")
        self._req.transport.write("\r\n".join([*lines, "", ""]).encode(errors="surrogateescape"))


async def remove_default_headers(_: web.Request, response: web.StreamResponse) -> None:
    """aiohttp's default Content-Type makes a browser save a page that it would have shown."""
    if isinstance(response, _RelayedResponse):
        for name in response.absent_headers:
            response.headers.popall(name, None)


def _is_websocket_upgrade(headers: Mapping[str, str]) -> bool:
    options = [option.strip() for option in headers.get("Connection", "").lower().split(",")]
    return "upgrade" in options and headers.get("Upgrade", "").lower() == "websocket"


def _require_utf8(request: web.Request, headers: Headers) -> None:
    """aiohttp's client would drop the invalid bytes."""
    for name, value in (("the request target", request.raw_path), *headers.items()):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise CallError("invalid_argument", f"{name} is not valid UTF-8") from None


def _check_response_head(reply: aiohttp.ClientResponse) -> None:
    """aiohttp's client accepts `Content-Length : 5`, which another hop could read as framing."""
    texts = (reply.reason or "", *reply.headers.values())
    if any(map(_CONTROL_CHARACTER.search, texts)) or not all(
        map(_FIELD_NAME.fullmatch, reply.headers)
    ):
        raise CallError("unavailable", "the server sent a malformed response header")


async def pass_on(
    request: web.Request,
    session: aiohttp.ClientSession,
    url: URL,
    back: Callable[[Mapping[str, str]], Headers] = passable,
    *,
    headers: Headers,
    **options: Any,
) -> web.StreamResponse:
    """`back` chooses the reply's headers. `headers` and `options` are the request's."""
    _require_utf8(request, headers)
    body = request.content if request.body_exists else None
    if is_upgrade := body is None and _is_websocket_upgrade(request.headers):
        headers.update(_UPGRADE_HEADERS)
    async with session.request(
        request.method, url, headers=headers, data=body, allow_redirects=False, **options
    ) as reply:
        _check_response_head(reply)
        response = _RelayedResponse(reply, back(reply.headers))
        is_accepted = reply.status == 101
        if is_accepted and not (is_upgrade and _is_websocket_upgrade(reply.headers)):
            raise CallError("unavailable", "the server switched to a protocol that was not offered")
        try:
            if is_accepted:
                await _splice_connections(request, reply, response)
            else:
                await response.prepare(request)
                await _copy_stream(reply.content, response.write)
        except (aiohttp.ClientError, OSError, ValueError):
            if request.transport:
                request.transport.abort()
    return response


async def _copy_stream(
    source: aiohttp.StreamReader, write: Callable[[bytes], Coroutine[Any, Any, None]]
) -> None:
    async for data in source.iter_any():
        async with asyncio.timeout(IDLE_SECONDS):
            await write(data)


class _RawConnection:
    """An upgraded connection. It replaces aiohttp's WebSocket parser, and parses nothing."""

    def __init__(self, protocol: BaseProtocol) -> None:
        self._protocol = protocol
        self._reader = aiohttp.StreamReader(protocol, _BUFFER_BYTES)

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self._reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self._reader.feed_eof()

    async def copy_to(self, sink: BaseProtocol) -> None:
        if not self._protocol.connected:
            self.feed_eof()
        with contextlib.suppress(ConnectionError):
            await _copy_stream(self._reader, StreamWriter(sink, asyncio.get_running_loop()).write)
        if sink.transport:
            sink.transport.close()


async def _splice_connections(
    request: web.Request, reply: aiohttp.ClientResponse, response: web.StreamResponse
) -> None:
    """Copy bytes both ways, so that extensions, pings and any kind of close arrive unchanged."""
    server_protocol = reply.connection.protocol if reply.connection else None
    if server_protocol is None or request.transport is None or request.transport.is_closing():
        raise ConnectionResetError("a connection closed during the WebSocket handshake")
    # Detects a client that vanished from an idle connection.
    client_socket = request.transport.get_extra_info("socket")
    client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    response.headers.update(_UPGRADE_HEADERS)
    response.force_close()
    await response.prepare(request)
    client: Any = _RawConnection(request.protocol)
    server = _RawConnection(server_protocol)
    request.protocol.set_parser(client)
    server_protocol.set_parser(server, None)
    await asyncio.gather(client.copy_to(server_protocol), server.copy_to(request.protocol))
