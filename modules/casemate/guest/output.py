"""Delivers a command's output to one client, without letting that client block the command."""

import asyncio
import contextlib
import os

from casemate.guest import wire
from casemate.guest.wire import Refusal

SPOOL_DIRECTORY = "/tmp"
MAX_SPOOL_BYTES = 256 << 20
# How long a command waits for a client before its output is spooled.
BACKPRESSURE_SECONDS = 1.0
# How long it waits for a client whose spool is full before that client is dropped.
OVERFLOW_SECONDS = 10.0
# One frame each of stdout and stderr.
_RESERVED_BYTES = 2 * (wire.HEADER.size + wire.OUTPUT_PIECE)


class Spool:
    """A FIFO of frames, as a ring buffer in an unlinked file."""

    def __init__(self) -> None:
        disk = os.statvfs(SPOOL_DIRECTORY)
        self.capacity = min(MAX_SPOOL_BYTES, disk.f_bavail * disk.f_frsize // 4)
        self.size = self._start = 0
        path = f"{SPOOL_DIRECTORY}/.casemate-{os.urandom(8).hex()}"
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)  # noqa: PTH108

    def push_frame(self, frame: bytes) -> None:
        if self.size + len(frame) > self.capacity:
            raise OSError(f"the spool is at its capacity of {self.capacity} bytes")
        offset = (self._start + self.size) % self.capacity
        head, tail = frame[: self.capacity - offset], frame[self.capacity - offset :]
        if os.pwrite(self._fd, head, offset) + os.pwrite(self._fd, tail, 0) < len(frame):
            raise OSError("short write to the spool")
        self.size += len(frame)

    def pop_frame(self) -> bytes:
        header = self._pop_bytes(wire.HEADER.size)
        return header + self._pop_bytes(wire.HEADER.unpack(header)[1])

    def _pop_bytes(self, count: int) -> bytes:
        head = os.pread(self._fd, min(count, self.capacity - self._start), self._start)
        self._start, self.size = (self._start + count) % self.capacity, self.size - count
        return head + os.pread(self._fd, count - len(head), 0)

    def close(self) -> None:
        os.close(self._fd)


class Subscriber:
    """The client gets all the output, or a prefix of it and then an error."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._spool: Spool | None = None
        self._flusher: asyncio.Task[None] | None = None
        self._progress = asyncio.Event()
        self._muted = False
        self.overflowed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def _is_active(self) -> bool:
        return not (self._muted or self.overflowed.done() or self._writer.is_closing())

    async def send_frame(self, frame: bytes) -> None:
        if not self._is_active():
            return
        try:
            if self._spool:
                self._spool.push_frame(frame)
                await self._wait_for_spool_space()
            else:
                self._writer.write(frame)
                await self._wait_for_socket_space()
        except OSError:
            # TimeoutError is one too.
            if self._is_active():
                self.overflowed.set_result(None)

    async def _wait_for_socket_space(self) -> None:
        if not self._writer.transport.get_write_buffer_size():
            return
        try:
            async with asyncio.timeout(BACKPRESSURE_SECONDS):
                await self._writer.drain()
        except TimeoutError:
            if self._is_active() and not self._spool:
                self._spool = Spool()
                self._flusher = asyncio.create_task(self._flush_spool())

    async def _wait_for_spool_space(self) -> None:
        while self._spool and self._spool.capacity - self._spool.size < _RESERVED_BYTES:
            self._progress.clear()
            await asyncio.wait_for(self._progress.wait(), OVERFLOW_SECONDS)

    async def _flush_spool(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._writer.drain()
            while self._spool and self._spool.size:
                self._writer.write(self._spool.pop_frame())
                self._progress.set()
                await self._writer.drain()
                await asyncio.sleep(0)
        self._close_spool()

    def _close_spool(self) -> None:
        if self._spool:
            self._spool.close()
            self._spool = None
            self._progress.set()

    async def flush(self) -> None:
        """Wait until the spool is empty. Raise `Refusal` if output was dropped."""
        if self._flusher:
            await self._flusher
        if self.overflowed.done() and not self._muted:
            raise Refusal(
                "resource_exhausted",
                "the client did not read the command's output, and the output buffer overflowed; "
                "the command was not stopped, so use commands.connect to get its exit code",
            )

    def mute(self) -> None:
        """Discard spooled and future output."""
        self._muted = True
        self._close_spool()
