"""What the broker asks of the operating system's network."""

import asyncio
import errno
import socket
import struct
from collections.abc import Sequence
from concurrent.futures import Executor
from ipaddress import IPv6Address, ip_address
from typing import Self

import aiohappyeyeballs

from casemate.policy.addresses import Address

# From <linux/netfilter_ipv4.h>. It gives a sockaddr_in.
_SO_ORIGINAL_DST = 80
_SOCKADDR = struct.Struct("!2xH4s8x")
# RFC 8305's Connection Attempt Delay.
_STAGGER = 0.25


class Network:
    def destination(self, sock: socket.socket) -> tuple[str, int]:
        """The address and port that the guest dialled, before the redirect."""
        raw = sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, _SOCKADDR.size)
        port, address = _SOCKADDR.unpack(raw)
        return socket.inet_ntoa(address), port

    async def resolve(self, host: str, threads: Executor | None) -> list[Address]:
        # The final dot keeps the host's search domains out of it.
        answers = await asyncio.get_running_loop().run_in_executor(
            threads, socket.getaddrinfo, f"{host}.", None, socket.AF_UNSPEC, socket.SOCK_STREAM
        )
        return [ip_address(answer[4][0]) for answer in answers]

    def is_own(self, address: Address) -> bool:
        """Whether this host has the address now. Nothing is sent."""
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        try:
            with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
                probe.bind((str(address), 0))
                # With ip_nonlocal_bind any bind succeeds, but a foreign source has no route.
                probe.connect(probe.getsockname())
        except OSError as error:
            foreign = (errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EINVAL, errno.EAFNOSUPPORT)
            if error.errno not in foreign:
                raise
            return False
        return True

    async def connect(self, addresses: Sequence[Address], port: int) -> socket.socket:
        """The first of these to answer."""
        candidates = [
            (_family(address), socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (str(address), port))
            for address in addresses
        ]
        return await aiohappyeyeballs.start_connection(candidates, happy_eyeballs_delay=_STAGGER)


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


class Watch:
    """Waits for a socket again and again. It stays with the poller while it keeps up."""

    def __init__(self, sock: socket.socket, *, to_write: bool = False) -> None:
        loop = self._loop = asyncio.get_running_loop()
        self._fd = sock.fileno()
        self._add = loop.add_writer if to_write else loop.add_reader
        self._remove = loop.remove_writer if to_write else loop.remove_reader
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._waiter:
            self._waiter = None
            self._remove(self._fd)

    def wait(self) -> asyncio.Future[None]:
        if self._waiter is None:
            self._add(self._fd, self._fire)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _fire(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        else:
            self.__exit__()


async def ready(sock: socket.socket, *, to_write: bool = False) -> None:
    with Watch(sock, to_write=to_write) as watch:
        await watch.wait()
