"""Puts a frame on a sandbox's tap, as a guest that had replaced its own kernel could."""

import contextlib
import fcntl
import os
import socket
import struct
from ipaddress import IPv6Address
from pathlib import Path

from casemate.base import syscalls
from casemate.base.errors import CasemateError
from casemate.guest.contract import GATEWAY_MAC, GUEST_MAC

_TUNGETVNETHDRSZ, _ETH_P_IPV6 = 0x800454D7, 0x86DD
_SOURCE = IPv6Address("fe80::2")


def _frame(address: IPv6Address, port: int, data: bytes) -> bytes:
    """`data` has an even length."""
    size, ends = 8 + len(data), _SOURCE.packed + address.packed
    head = struct.pack("!3H", port, port, size)
    summed = ends + struct.pack("!2I", size, socket.IPPROTO_UDP) + head + data
    checksum = 0xFFFF - int.from_bytes(summed) % 0xFFFF
    link = bytes.fromhex((GATEWAY_MAC + GUEST_MAC).replace(":", ""))
    network = struct.pack("!HIHBB", _ETH_P_IPV6, 6 << 28, size, socket.IPPROTO_UDP, 64) + ends
    return link + network + head + checksum.to_bytes(2) + data


def send_ipv6(monitor: int, address: str, port: int, data: bytes) -> None:
    """The minimal kernel has no IPv6, so its own attempts would test nothing outside it."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, process := syscalls.open_pidfd(monitor))
        for link in Path(f"/proc/{monitor}/fd").iterdir():
            if link.readlink().name == "tun":
                try:
                    tap = syscalls.duplicate_process_fd(process, int(link.name))
                except OSError:
                    break
                stack.callback(os.close, tap)
                (padding,) = struct.unpack("i", fcntl.ioctl(tap, _TUNGETVNETHDRSZ, bytes(4)))
                os.write(tap, bytes(padding) + _frame(IPv6Address(address), port, data))
                return
    raise CasemateError("the monitor's tap could not be borrowed")
