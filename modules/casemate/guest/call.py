"""One request from the host, on a connection of its own."""

import asyncio
import contextlib
import select
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from casemate.guest import wire

Reply = dict[str, Any]


@dataclass
class Call:
    request: dict[str, Any]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def __getitem__(self, name: str) -> Any:
        return self.request[name]

    async def send(self, reply: Reply) -> None:
        self.writer.write(wire.json_frame(reply))
        await self.writer.drain()

    async def send_list(self, name: str, items: list[Any]) -> None:
        for start in range(0, len(items), wire.BATCH):
            await self.send({name: items[start : start + wire.BATCH]})

    async def data(self) -> bytes:
        """The next piece of input. An empty one is its end."""
        return (await wire.read_frame(self.reader))[1]

    def is_disconnected(self) -> bool:
        """Return whether the host has closed the connection, even behind unread data."""
        if self.writer.is_closing():
            return True
        poller = select.poll()
        poller.register(self.writer.get_extra_info("socket"), select.POLLRDHUP)
        return bool(poller.poll(0))

    async def until_hang_up(
        self, work: asyncio.Future[Any], on_byte: Callable[[bytes], None] = lambda _: None
    ) -> None:
        """Wait for `work`, or for the host to leave. It does not cancel `work`."""

        async def listen() -> None:
            with contextlib.suppress(OSError):
                while byte := await self.reader.read(1):
                    on_byte(byte)

        hung_up = asyncio.create_task(listen())
        try:
            await asyncio.wait([work, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hung_up.cancel()


Handler = Callable[[Call], Awaitable[Reply | None]]
