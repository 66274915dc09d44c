"""The tunnel through a corporate proxy, over TCP or TLS."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from ipaddress import IPv6Address
from typing import Any

from casemate.broker import http1
from casemate.broker.messages import Fields, Refusal
from casemate.broker.stream import Stream
from casemate.policy.addresses import Address


class _Bytewise:
    """Reads no further than it must, since an upstream that speaks first follows at once."""

    def __init__(self, receive: Callable[[], Awaitable[bytes]]) -> None:
        self._receive = receive
        self.unread = memoryview(b"")

    async def read(self) -> bytes:
        data = self.unread or memoryview(await self._receive())
        self.unread = data[1:]
        return bytes(data[:1])


async def _request_tunnel(
    source: _Bytewise,
    send: Callable[[bytes], Awaitable[None]],
    host: Address | str,
    port: int,
    fields: Fields,
) -> None:
    target = f"[{host}]:{port}" if isinstance(host, IPv6Address) else f"{host}:{port}"
    await send(http1.request_head("CONNECT", target, [(b"Host", target.encode()), *fields], 0))
    try:
        response = await http1.ResponseReader(source).response("HEAD")
    except http1.Malformed:
        response = None
    if not (response and 200 <= response.status < 300):
        # Its own words are left out, since they might repeat its password.
        answer = f"answered {response.status}" if response else "gave no HTTP reply"
        raise Refusal(502, f"`upstream.proxy` {answer} when asked for {target}")


async def tunnel(sock: socket.socket, host: Address | str, port: int, fields: Fields) -> None:
    loop = asyncio.get_running_loop()
    source = _Bytewise(partial(loop.sock_recv, sock, 1))
    await _request_tunnel(source, partial(loop.sock_sendall, sock), host, port, fields)


class TlsProxyStream(Stream):
    """A TLS connection to the proxy. It carries a second `Stream`, which may start its own TLS."""

    _inner: Stream | None = None

    async def open_tunnel(
        self,
        context: ssl.SSLContext,
        proxy_host: str,
        host: Address | str,
        port: int,
        fields: Fields,
    ) -> Stream:
        try:
            await self.start_tls(context, proxy_host)
        except ssl.SSLError as error:
            raise Refusal(
                502,
                f"TLS to `upstream.proxy` failed ({error}); a private CA belongs in `upstream.ca`",
            ) from None
        source = _Bytewise(self.read)
        await _request_tunnel(source, self.write, host, port, fields)
        inner = self._inner = Stream(self._turns)
        inner.connection_made(_TunnelTransport(self, self._transport, inner))
        inner.data_received(bytes(source.unread))
        return inner

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._inner:
            self._inner.pause_writing()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._inner:
            self._inner.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._inner = None

    def write_eof(self) -> None:
        # OpenSSL's shutdown would fail on records that have arrived and are still unread.
        unread = self._incoming.read()
        super().write_eof()
        self._incoming.write(unread)


class _TunnelTransport(asyncio.Transport):
    """The part of the transport interface that `Stream` uses, on top of a `TlsProxyStream`."""

    def __init__(self, outer: Stream, tcp: asyncio.Transport, inner: Stream) -> None:
        super().__init__()
        self._outer = outer
        self._tcp = tcp
        self._reading = asyncio.Event()
        self._reading.set()
        self._reader = asyncio.create_task(self._read_into(inner))

    async def _read_into(self, inner: Stream) -> None:
        try:
            while data := await self._outer.read():
                inner.data_received(data)
                await self._reading.wait()
            inner.eof_received()
        except OSError:
            self._outer.abort()
            inner.connection_lost(None)
        except asyncio.CancelledError:
            inner.connection_lost(None)
            raise

    def pause_reading(self) -> None:
        self._reading.clear()

    def resume_reading(self) -> None:
        self._reading.set()

    def is_closing(self) -> bool:
        return self._tcp.is_closing()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tcp.get_extra_info(name, default)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._tcp.set_write_buffer_limits(high, low)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        try:
            self._outer.put(bytes(data))
        except OSError:
            self.abort()

    def write_eof(self) -> None:
        self._outer.write_eof()

    def close(self) -> None:
        self._reader.cancel()
        self._outer.close()

    def abort(self) -> None:
        self._reader.cancel()
        self._outer.abort()
