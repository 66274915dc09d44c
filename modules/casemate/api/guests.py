"""Connections to the agents. All that comes back is hostile input, bounded in size and time."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from pydantic import Field

from casemate.api import errors
from casemate.api.auth import Gate, Grant
from casemate.api.replies import Reply
from casemate.guest import wire
from casemate.guest.contract import AGENT_PORT, GUEST_ADDRESS
from casemate.runtime import ipc
from casemate.runtime.ipc import CallError
from casemate.runtime.sandbox import Sandbox

REPLY_SECONDS = 30
# How long a transfer may make no progress.
STALL_SECONDS = 120
# For a call that may wait for a machine to boot, or to be saved.
SLOW_SECONDS = 900
MAX_LINKS = 512

# A list of files or events, in all its frames.
MAX_LIST = 64 << 20
# What a guest may still send once it has been asked to stop: enough for all that was in flight.
MAX_UNWANTED = 64 << 20

Output = tuple[int, bytes]


class CommandReply(Reply):
    """A reply with the fields of a command's result. The last release's agent sets neither."""

    command_id: str = Field("", pattern=r"^([0-9a-f]{16})?$")
    timed_out: bool = False


class Link:
    """One request to one agent."""

    def __init__(
        self,
        grant: Grant,
        sandbox: Sandbox,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.grant = grant
        self.sandbox = sandbox
        self._reader = reader
        self._writer = writer
        self._received = 0
        self._cause = CallError("unavailable", "the sandbox's agent hung up")

    def send(self, request: dict[str, Any], data: bytes | None = None) -> None:
        frames = wire.json_frame(request)
        if len(frames) > wire.MAX_FRAME:
            raise CallError("invalid_argument", f"the request is over {wire.MAX_FRAME} bytes")
        self._write(frames if data is None else frames + wire.frame(wire.DATA, data))

    async def send_data(self, data: bytes | bytearray) -> None:
        """One piece of a file. An empty one is its end."""
        self._write(wire.HEADER.pack(wire.DATA, len(data)) + data)
        with self._reporting():
            await asyncio.wait_for(self._writer.drain(), STALL_SECONDS)

    def mute(self) -> None:
        """Ask for a command's exit status without its output."""
        self.send_control_byte(wire.MUTE)

    def send_control_byte(self, byte: bytes) -> None:
        self._write(byte)

    def _write(self, data: bytes) -> None:
        # On a closed link, the next read reports why.
        if not self._writer.is_closing():
            self._writer.write(data)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise CallError("deadline_exceeded", "the sandbox's agent did not answer") from None
        except (OSError, EOFError):
            raise self._cause from None
        except ValueError:
            raise malformed() from None

    async def receive(self) -> CommandReply | Output:
        """A reply, or a piece of output with the kind of its frame. It may wait for ever."""
        with self._reporting():
            kind, payload = await wire.read_frame(self._reader)
            # An empty frame is work too.
            self._received += max(len(payload), 1024)
            if kind != wire.JSON:
                if len(payload) > (wire.PIECE if kind == wire.DATA else wire.OUTPUT_PIECE):
                    raise ValueError
                return kind, payload
            reply = CommandReply.model_validate_json(payload)
        if reply.error:
            code = reply.error.code if reply.error.code in errors.CODES else "internal"
            raise CallError(code, reply.error.message[:1000])
        return reply

    async def next(self, seconds: float = STALL_SECONDS) -> CommandReply | Output:
        with self._reporting():
            async with asyncio.timeout(seconds):
                return await self.receive()

    async def reply(self, seconds: float = REPLY_SECONDS) -> CommandReply:
        if not isinstance(reply := await self.next(seconds), Reply):
            raise malformed()
        return reply

    async def parts(self, seconds: float) -> AsyncIterator[Reply]:
        """The parts of a list, if there is one, and then the last reply."""
        deadline = time.monotonic() + seconds
        while True:
            yield (reply := await self.reply(deadline - time.monotonic()))
            if not (reply.entries or reply.events):
                return
            if self._received > MAX_LIST:
                raise CallError("invalid_argument", "the list is too long; ask for less at a time")
            await asyncio.sleep(0)

    async def status(self, seconds: float | None = REPLY_SECONDS) -> int:
        """A muted command's exit status."""
        if (status := (await self.skip_output(seconds)).status) is None:
            raise malformed()
        return status

    async def skip_output(self, seconds: float | None) -> CommandReply:
        """Return the reply that follows a muted command's output."""
        most = self._received + MAX_UNWANTED
        with self._reporting():
            async with asyncio.timeout(seconds):
                while not isinstance(reply := await self.receive(), Reply):
                    if self._received > most:
                        raise malformed()
        return reply

    def hand_over(self, protocol: asyncio.Protocol) -> None:
        """Let another protocol speak on the connection. `close` still ends it."""
        self._writer.transport.set_protocol(protocol)
        protocol.connection_made(self._writer.transport)

    def close(self, cause: CallError | None = None) -> None:
        self._cause = cause or self._cause
        self._writer.transport.abort()


def gone(sandbox_id: str) -> CallError:
    """The SDK looks for this code and these words."""
    return CallError("unavailable", f"sandbox {sandbox_id} was not found, or is paused")


def malformed() -> CallError:
    return CallError("internal", "the sandbox's agent sent a malformed reply")


class Guests:
    def __init__(self, supervisor: ipc.Client, gate: Gate) -> None:
        self._gate = gate
        self._supervisor = supervisor
        self._links: dict[str, set[Link]] = {}
        self._taken: dict[str, int] = {}
        # Called for a sandbox that is not running, which it may resume.
        self.wake: Callable[[Grant], Awaitable[None]] | None = None
        # Called for a running sandbox whose links were lost: by a resume, a fork or a restart.
        self.on_links_lost: Callable[[str], None] = lambda _: None
        self._disconnected_ids: set[str] = set()

    @contextlib.asynccontextmanager
    async def link(self, grant: Grant) -> AsyncIterator[Link]:
        sandbox_id = grant.sandbox_id
        with self._slot(sandbox_id):
            try:
                dialled = await self._dial(grant)
            except CallError as error:
                raise gone(sandbox_id) if error.code == "not_found" else error from None
            streams = await _connect(dialled.sockets[0])
            link = Link(grant, Sandbox.model_validate(dialled.body), *streams)
            self._links[sandbox_id].add(link)
            try:
                yield link
            finally:
                self._links[sandbox_id].discard(link)
                link.close()

    async def _dial(self, grant: Grant) -> ipc.Message:
        call = {"id": grant.sandbox_id, "actor": grant.actor}
        try:
            return await self._supervisor.call("dial", call, timeout=SLOW_SECONDS)
        except CallError as error:
            if not (error.code == "not_found" and grant.key and self.wake):
                raise
        await self.wake(grant)
        return await self._supervisor.call("dial", call)

    @contextlib.contextmanager
    def _slot(self, sandbox_id: str) -> Iterator[None]:
        taken = self._taken.get(sandbox_id, 0)
        if taken >= MAX_LINKS:
            raise CallError("resource_exhausted", f"the sandbox has {MAX_LINKS} calls open")
        self._taken[sandbox_id] = taken + 1
        self._links.setdefault(sandbox_id, set())
        try:
            yield
        finally:
            self._taken[sandbox_id] -= 1
            if not self._taken[sandbox_id]:
                del self._taken[sandbox_id], self._links[sandbox_id]

    async def ask(self, grant: Grant, request: dict[str, Any], data: bytes | None = None) -> Reply:
        async with self.link(grant) as link:
            link.send(request, data)
            return await link.reply()

    def hang_up(self, sandbox_id: str) -> None:
        """On these words the SDK asks whether the sandbox still runs, and tells its caller."""
        cause = f"the connection to sandbox {sandbox_id} ended before the stream completed"
        self._disconnected_ids.add(sandbox_id)
        for link in self._links.get(sandbox_id, ()):
            link.close(CallError("unavailable", cause))

    async def watch(self) -> None:
        """End the links of revoked keys, and of killed machines, which close no connections."""
        restarted = True
        while True:
            await asyncio.sleep(0.5)
            for link in itertools.chain(*self._links.values()):
                if not self._gate.holds(link.grant):
                    link.close(CallError("unauthenticated", "the API key is no longer good"))
            if not (self._links or self._disconnected_ids or restarted):
                continue
            linked = set(self._links)
            disconnected_ids, self._disconnected_ids = self._disconnected_ids, set()
            try:
                alive = set((await self._supervisor.call("ids")).body["ids"])
            except CallError:
                self._disconnected_ids |= disconnected_ids
                continue
            for sandbox_id in linked - alive:
                self.hang_up(sandbox_id)
            for sandbox_id in alive if restarted else alive & disconnected_ids:
                self.on_links_lost(sandbox_id)
            restarted = False


async def _connect(sock: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    try:
        sock.setblocking(False)
        async with asyncio.timeout(REPLY_SECONDS):
            await asyncio.get_running_loop().sock_connect(sock, (GUEST_ADDRESS, AGENT_PORT))
        return await asyncio.open_connection(sock=sock, limit=1 << 18)
    except BaseException as error:
        sock.close()
        if isinstance(error, OSError):
            raise CallError("unavailable", "the sandbox's agent cannot be reached") from error
        raise
