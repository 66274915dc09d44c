"""A connection that is passed on byte for byte: `protocol: tcp`, or TLS with `passthrough`.

The kernel moves the bytes, through a pipe. They are counted between its two ends.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
from collections.abc import Callable

from casemate.broker import caps
from casemate.broker.messages import Refusal
from casemate.broker.network import Watch, ready
from casemate.broker.pace import Bucket, Turns, together
from casemate.broker.requests import names_host
from casemate.broker.rulebook import Ask, Site
from casemate.broker.sandbox import Flow, Sandbox
from casemate.broker.stream import PIECE, Stream, prepare, reset_on_close
from casemate.broker.upstreams import AddressDenied
from casemate.policy.problems import show

_PIPE_BYTES = 1 << 20
_PACED_BYTES = 16 << 10
_SPARE_PIPES = 4
# From <netinet/tcp.h>.
_TCP_CLOSE = 7
# A connection holds a pipe only while bytes are on their way.
_spare: list[tuple[int, int]] = []


class _Guest:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.ended = False

    def abandoned(self, since: float, pacing: bool) -> bool:
        """A relay may stay half closed for as long as the guest is there."""
        return (
            self.ended and self.sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 1)[0] == _TCP_CLOSE
        )


async def relay(sandbox: Sandbox, sock: socket.socket, site: Site) -> None:
    """Return once both sides have ended. Anything else raises, so that the guest is reset."""
    ask, facts, allowed, guest = Ask(site, relayed=True), site._asdict(), False, _Guest(sock)
    try:
        prepare(sock)
        hello = await _hello(sandbox, sock, site) if site.scheme == "https" else b""
        permit = sandbox.judge(ask)
        with Flow(sandbox, guest, ask, permit) as flow:
            # Under a wildcard, the name that is looked up carries data too.
            sandbox.meter.admit(len(site.host) + len(hello), 0)
            allowed = True
            await sandbox.ledger.allow("net.connect", facts, permit.grounds)
            upstream, address = await sandbox.upstreams.open_connection(permit)
            if isinstance(upstream, Stream):
                try:
                    flow.use(address, permit)
                    await upstream.write(hello)
                    await _copy_both_ways(sandbox, guest, upstream)
                    upstream.close()
                finally:
                    upstream.abort()
            else:
                with upstream:
                    flow.use(address, permit)
                    await asyncio.get_running_loop().sock_sendall(upstream, hello)
                    await _both_ways(sandbox, guest, upstream)
                    reset_on_close(upstream, False)
        reset_on_close(sock, False)
    except (Refusal, OSError) as error:
        if allowed and not isinstance(error, AddressDenied):
            await sandbox.ledger.error(**facts, reason=str(error))
        else:
            await sandbox.ledger.deny("net.connect", **facts, reason=str(error))
        raise ConnectionAbortedError(str(error)) from None


async def _hello(sandbox: Sandbox, sock: socket.socket, site: Site) -> bytes:
    """The client's first bytes, once they have named the host that it dialled."""
    hello, reader = b"", sandbox.shared.certificates.hello_reader()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(caps.HEAD_TIME):
            while len(hello) < caps.HEAD_BYTES and not reader.done:
                await sandbox.turns.take()
                if not (data := await asyncio.get_running_loop().sock_recv(sock, caps.HEAD_BYTES)):
                    break
                hello += data
                reader.feed(data)
    if reader.name is None:
        raise Refusal(403, "`passthrough` takes TLS that names its server, and this is not that")
    if not names_host(reader.name, site.host):
        raise Refusal(403, f"TLS names {show(reader.name)}, but the connection is to {site.host}")
    return hello


async def _both_ways(sandbox: Sandbox, guest: _Guest, upstream: socket.socket) -> None:
    meter, turns = sandbox.meter, sandbox.turns

    async def up() -> None:
        await _pour(guest.sock, upstream, meter.send, lambda: meter.up, turns)
        guest.ended = True

    await together(up(), _pour(upstream, guest.sock, meter.receive, lambda: meter.down, turns))


async def _copy_both_ways(sandbox: Sandbox, guest: _Guest, upstream: Stream) -> None:
    """Through a TLS proxy, where the kernel cannot move the bytes."""
    meter, loop = sandbox.meter, asyncio.get_running_loop()

    async def copy_up() -> None:
        while data := await loop.sock_recv(guest.sock, _PACED_BYTES if meter.up else PIECE):
            await sandbox.turns.take()
            meter.send(len(data))
            if meter.up:
                await meter.up.wait(len(data))
            await upstream.write(data)
        upstream.write_eof()
        guest.ended = True

    async def copy_down() -> None:
        while data := await upstream.read():
            meter.receive(len(data))
            if meter.down:
                await meter.down.wait(len(data))
            await loop.sock_sendall(guest.sock, data)
        guest.sock.shutdown(socket.SHUT_WR)

    await together(copy_up(), copy_down())


async def _pour(
    source: socket.socket,
    sink: socket.socket,
    count: Callable[[int], None],
    bandwidth: Callable[[], Bucket | None],
    turns: Turns,
) -> None:
    with Watch(source) as readable:
        while True:
            await readable.wait()
            await turns.take()
            bucket, pipe = bandwidth(), _take_pipe()
            try:
                size = _splice(source.fileno(), pipe[1], _PACED_BYTES if bucket else _PIPE_BYTES)
                if left := size:
                    count(left)
                    if bucket:
                        await bucket.wait(left)
                    while left := left - (_splice(pipe[0], sink.fileno(), left) or 0):
                        await ready(sink, to_write=True)
            except BaseException:
                # It may hold bytes, which must reach no other connection.
                _close(pipe)
                raise
            if len(_spare) < _SPARE_PIPES:
                _spare.append(pipe)
            else:
                _close(pipe)
            if size == 0:
                return sink.shutdown(socket.SHUT_WR)


def _splice(source: int, sink: int, size: int) -> int | None:
    try:
        return os.splice(source, sink, size, flags=os.SPLICE_F_NONBLOCK)
    except BlockingIOError:
        return None


def _take_pipe() -> tuple[int, int]:
    if _spare:
        return _spare.pop()
    pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    # Past a user's allowance of pipe memory it stays small, which is only slower.
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe


def _close(pipe: tuple[int, int]) -> None:
    for end in pipe:
        os.close(end)
