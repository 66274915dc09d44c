"""Moves a file's contents over a call's connection, in a thread and with one copy."""

import asyncio
import contextlib
import fcntl
import mmap
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, cast

from casemate.guest import wire
from casemate.guest.call import Call

# Past this a file bypasses the page cache, which it would only flush, at several times the cost.
CACHED = 32 << 20
BUFFER = 4 * wire.PIECE
# Separate from the default executor, so that stalled transfers cannot block other calls.
_EXECUTOR = ThreadPoolExecutor(max_workers=16)


async def run(
    work: Callable[[socket.socket, IO[bytes], memoryview], None], call: Call, file: IO[bytes]
) -> None:
    """The host sends no data until it has the first reply, so the stream holds none back."""
    cast(asyncio.Transport, call.writer.transport).pause_reading()
    await call.send({})
    with call.writer.get_extra_info("socket").dup() as sock:
        sock.setblocking(True)
        try:
            buffer = memoryview(mmap.mmap(-1, BUFFER, mmap.MAP_PRIVATE))
            await asyncio.get_running_loop().run_in_executor(_EXECUTOR, work, sock, file, buffer)
        finally:
            sock.setblocking(False)


def _bypass_cache(file: IO[bytes], wanted: bool) -> None:
    """It takes whole pages, so not a file's end. Not every file system has it."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_NONBLOCK | (os.O_DIRECT if wanted else 0))


def send(sock: socket.socket, file: IO[bytes], buffer: memoryview) -> None:
    _bypass_cache(file, large := os.fstat(file.fileno()).st_size > CACHED)
    # Some of the kernel's own files refuse a read as large as the buffer.
    while size := os.readv(file.fileno(), [buffer if large else buffer[: wire.PIECE]]):
        if large and size < BUFFER:
            _bypass_cache(file, False)
        for start in range(0, size, wire.PIECE):
            piece = buffer[start : min(start + wire.PIECE, size)]
            sock.sendall(wire.HEADER.pack(wire.DATA, len(piece)), socket.MSG_MORE)
            sock.sendall(piece)


def _fill(sock: socket.socket, view: memoryview) -> memoryview:
    rest = view
    while rest:
        if not (size := sock.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[size:]
    return view


def _write(file: IO[bytes], view: memoryview, offset: int) -> OSError | None:
    _bypass_cache(file, len(view) == BUFFER and offset >= CACHED)
    try:
        while view:
            view = view[os.write(file.fileno(), view) :]
    except OSError as error:
        return error
    return None


def receive(sock: socket.socket, file: IO[bytes], buffer: memoryview) -> None:
    header, held, offset, failure = memoryview(bytearray(wire.HEADER.size)), 0, 0, None
    while left := wire.HEADER.unpack(_fill(sock, header))[1]:
        while size := len(_fill(sock, buffer[held : held + left])):
            held, left = held + size, left - size
            if held == BUFFER:
                # After a failure it reads on. Closing on unread input would lose the error.
                failure = failure or _write(file, buffer, offset)
                held, offset = 0, offset + BUFFER
    if failure := failure or _write(file, buffer[:held], offset):
        raise failure
