"""Connect's server streams, with JSON messages."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import orjson
from aiohttp import web

from casemate.api.errors import connect_error
from casemate.guest import wire
from casemate.runtime.ipc import CallError

END_OF_STREAM = 2
# Well inside the idle limit of common load balancers.
KEEPALIVE_SECONDS = 20


class Stream:
    """The reply to one call. Sending to a caller who has left is not an error."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(headers={"Content-Type": "application/connect+json"})
        self.abandoned = False
        self._started = False
        self.on_abandon: Callable[[], None] = lambda: None

    async def messages(self) -> AsyncIterator[bytes]:
        body = self._request.content
        try:
            while first := await body.read(1):
                flags, size = wire.HEADER.unpack(first + await body.readexactly(4))
                if flags or size > wire.MAX_FRAME:
                    raise CallError("invalid_argument", "a message is compressed or over 4 MiB")
                yield await body.readexactly(size)
        except (EOFError, ConnectionError):
            raise CallError("invalid_argument", "the request ends inside a message") from None

    async def request(self) -> bytes:
        return await anext(self.messages(), b"")

    def seconds(self) -> float | None:
        """The caller's deadline, if it has one."""
        text = self._request.headers.get("Connect-Timeout-Ms", "0")
        if not (text.isascii() and text.isdigit() and len(text) <= 10):
            raise CallError("invalid_argument", "Connect-Timeout-Ms is not a whole number")
        return int(text) / 1000 or None

    def is_disconnected(self) -> bool:
        return self.abandoned or self._request.transport is None

    async def write(self, message: dict[str, Any], flags: int = wire.JSON) -> None:
        self._started = True
        try:
            await self.response.prepare(self._request)
            await self.response.write(wire.frame(flags, orjson.dumps(message)))
        except ConnectionError:
            self.abandoned = True
            self.on_abandon()

    async def keep_alive(self, message: dict[str, Any] | None) -> None:
        while message and not self.abandoned:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            # The SDK fails a call whose first message is not its start event.
            if self._started:
                await self.write(message)


async def respond(
    request: web.Request,
    produce: Callable[[Stream], Awaitable[None]],
    keepalive: dict[str, Any] | None = None,
) -> web.StreamResponse:
    """In a stream, an error travels in the last message and not in the status."""
    stream = Stream(request)
    pings = asyncio.create_task(stream.keep_alive(keepalive))
    end: dict[str, Any] = {}
    try:
        await produce(stream)
    except CallError as error:
        end = {"error": connect_error(error.code, str(error))}
    finally:
        pings.cancel()
    await stream.write(end, END_OF_STREAM)
    return stream.response
