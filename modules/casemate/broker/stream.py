"""A TCP connection with back-pressure, which can turn into TLS at any point.

The event loop's own TLS transport will not do: it drops bytes that arrive just before the end
while reading is paused, and does not tell a cut connection from a closed one.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
import time
from typing import Self, cast

from casemate.broker.pace import Turns

PIECE = 256 << 10
_HIGH_WATER = PIECE + 1
_SMALL = 16 << 10
# In one read. A record of one byte costs nearly as much as a full one.
_RECORDS = 256
_OPTIONS = {
    socket.TCP_NODELAY: 1,
    # A peer that vanished is noticed within two minutes, however quiet the stream is.
    socket.TCP_KEEPIDLE: 60,
    socket.TCP_KEEPINTVL: 15,
    socket.TCP_KEEPCNT: 4,
}


class Stream(asyncio.Protocol):
    """One task may read while another writes. Every failure is an `OSError`."""

    _transport: asyncio.Transport

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.tls: ssl.SSLObject | None = None
        # The peer will send no more, though what it sent may still be unread.
        self.ended = False
        self.lost = False
        # The peer has more written to it than it should hold unread.
        self.blocked = False
        self.last_write = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._clean_end = self._wrote_eof = self._due = False
        self._paused = False
        self._arrival: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    @classmethod
    async def open(cls, sock: socket.socket, turns: Turns) -> Self:
        """Take over a connected socket that has been through `prepare`."""
        stream = cls(turns)
        await asyncio.get_running_loop().create_connection(lambda: stream, sock=sock)
        return stream

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._incoming.write(data)
        if self._incoming.pending >= _HIGH_WATER and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        self._wake()

    def eof_received(self) -> bool:
        self.ended = self._clean_end = True
        self._wake()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended = self.lost = True
        self._wake()
        self.resume_writing()

    def pause_writing(self) -> None:
        self.blocked = True
        self._writable.clear()

    def resume_writing(self) -> None:
        self.blocked = False
        self._writable.set()

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def time_out(self) -> None:
        """End a `read` that is waiting, with `TimeoutError`."""
        if self._arrival and not self._arrival.done():
            self._arrival.set_exception(TimeoutError())

    def _more(self) -> asyncio.Future[None]:
        if self.ended:
            raise ConnectionResetError("the connection was cut")
        if self._paused:
            self._paused = False
            self._transport.resume_reading()
        self._arrival = self._loop.create_future()
        return self._arrival

    @property
    def quiet(self) -> bool:
        """Open, with nothing unread."""
        return not (self.ended or self._incoming.pending)

    async def peek(self, size: int) -> bytes:
        """At least `size` bytes, unless the stream ends first. They stay unread."""
        while self._incoming.pending < size and not self.ended:
            await self._more()
        data = self._incoming.read()
        self._incoming.write(data)
        return data

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """Shake hands: as the client of `server_name`, or without one as the server."""
        self.tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        while True:
            await self._turns.take()
            try:
                return self.tls.do_handshake()
            except ssl.SSLWantReadError:
                pass
            finally:
                self._flush()
            await self._more()

    async def read(self, *, ragged: bool = False) -> bytes:
        """About PIECE bytes at most, or none at a clean end.

        With TLS that takes close_notify, unless the end may be `ragged`.
        """
        incoming, tls = self._incoming, self.tls
        while True:
            if (pending := incoming.pending) and self._turns.spent():
                await self._turns.take()
            if tls is None:
                if pending or self._clean_end:
                    return incoming.read(PIECE)
            elif (pending or self.ended) and (data := self._decrypt(tls)) is not None:
                return data
            elif ragged and self._clean_end:
                return b""
            elif self.blocked:
                # A peer that asks for key updates and never reads must not fill our memory.
                await self._writable.wait()
                continue
            await self._more()

    def _decrypt(self, tls: ssl.SSLObject) -> bytes | None:
        records: list[bytes] = []
        size = 0
        try:
            while size < PIECE:
                # One call gives one whole record, which is at most 16 KiB.
                if not (record := tls.read(1 << 14)):
                    self.ended = True
                    return b"".join(records)
                records.append(record)
                if not (self._incoming.pending or self.ended):
                    break
                size += max(len(record), PIECE // _RECORDS)
        except ssl.SSLWantReadError:
            self._flush()
        except ssl.SSLZeroReturnError:
            # Once our own close_notify is sent, the peer's raises instead of reading as empty.
            self.ended = True
            return b"".join(records)
        return b"".join(records) or None

    def _flush(self) -> None:
        self._due = False
        if self._outgoing.pending and not (self._transport.is_closing() or self._wrote_eof):
            self._transport.write(self._outgoing.read())

    def put(self, data: bytes) -> None:
        """Write, and leave it to the caller to `drain`."""
        if self._transport.is_closing() or self._wrote_eof:
            raise ConnectionResetError("the connection was cut")
        (self.tls or self._outgoing).write(data)
        if self._outgoing.pending > _SMALL:
            self._flush()
        elif not self._due:
            # A write wakes its reader, which may take the core and empty its caches. So the work
            # of a pass is done first, and its writes follow together.
            self._due = True
            self._turns.soon(self._flush)

    async def drain(self) -> None:
        await self._writable.wait()

    async def write(self, data: bytes) -> None:
        self.put(data)
        if self.blocked:
            await self._writable.wait()
        self.last_write = time.monotonic()

    def write_eof(self) -> None:
        if self._transport.is_closing() or self._wrote_eof:
            return
        if self.tls:
            # This sends close_notify, then complains that the peer's has not come.
            with contextlib.suppress(ssl.SSLError):
                self.tls.unwrap()
        self._flush()
        self._wrote_eof = True
        self._transport.write_eof()

    async def finish(self, linger: float) -> None:
        """Deliver what was written, then close. Closing on unread bytes would reset instead."""
        self.write_eof()
        if not self._transport.is_closing():
            self._transport.set_write_buffer_limits(0)
        await self._writable.wait()
        with contextlib.suppress(OSError):
            async with asyncio.timeout(linger):
                while True:
                    self._incoming.read()
                    await self._more()
        self.close()

    def close(self) -> None:
        """Close a connection that has nothing left to write."""
        self.write_eof()
        if not self._transport.is_closing():
            reset_on_close(self._transport.get_extra_info("socket"), False)
            self._transport.close()

    def abort(self) -> None:
        """Reset the connection, so that the peer cannot take what it has for the whole."""
        self._flush()
        if not self._transport.is_closing():
            self._transport.abort()


def prepare(sock: socket.socket) -> None:
    sock.setblocking(False)
    # Until it has ended well, closing it is a reset, even if this process is killed.
    reset_on_close(sock)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _OPTIONS.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def reset_on_close(sock: socket.socket, reset: bool = True) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
