"""Joins the host to a port in the guest, on whichever local address it listens."""

import asyncio
import contextlib
import ipaddress
import struct
from collections.abc import Iterator
from pathlib import Path

from casemate.guest.call import Call
from casemate.guest.wire import Refusal

_TCP_LISTEN = "0A"


def _iterate_addresses(port: int) -> Iterator[str]:
    """Yield 127.0.0.1, which needs no lookup, and then the address of each listener on `port`."""
    yield "127.0.0.1"
    for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")):
        for row in table.read_text().splitlines()[1:] if table.exists() else ():
            _, local_address, _, state, *_ = row.split()
            hex_address, _, hex_port = local_address.partition(":")
            if state == _TCP_LISTEN and int(hex_port, 16) == port:
                # The kernel prints an address as 32-bit words in host byte order.
                words = struct.iter_unpack("!I", bytes.fromhex(hex_address))
                address = ipaddress.ip_address(b"".join(struct.pack("=I", *word) for word in words))
                yield "::1" if address.version == 6 and address.is_unspecified else str(address)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()


async def tunnel(call: Call) -> None:
    """After the reply, the connection carries the port's own bytes."""
    for address in _iterate_addresses(call["port"]):
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(address, call["port"])
            break
    else:
        raise Refusal("unavailable", f"the sandbox is running but port is not open: {call['port']}")
    with contextlib.closing(writer):
        await call.send({})
        # The host speaks first, so that it has read the reply before the port's bytes come.
        writer.write(await call.reader.read(1 << 18))
        await asyncio.gather(_copy(call.reader, writer), _copy(reader, call.writer))
